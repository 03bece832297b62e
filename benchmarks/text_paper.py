"""The LoRA training of the paper's SD3 script, implemented from its description."""

import time
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..guards.text_layers.probe_sampler import ProbeSampler
from ..guards.text_lora.adapter import export_lora
from ..guards.text_lora.config import TrainingConfig
from ..guards.text_lora.latent_pairs import LatentPair
from ..guards.text_lora.trainable_model import TrainableModel, load_trainable_copy
from ..host import auxiliary_models
from ..host.conditioning import get_layout
from ..host.method_patching import wrap_methods
from ..utils.batching import group_by_key

RANK = 4
LEARNING_RATE = 1e-4
SNAPSHOT_INTERVAL_STEPS = 20


class Snapshot(NamedTuple):
    step_count: int
    seconds: float
    lora: dict[str, Tensor]


class _StandardAdapter(nn.Module):
    """A LoRA without whitening or output scaling."""

    def __init__(self, layer: nn.Linear, generator: torch.Generator) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(RANK, layer.in_features, generator=generator) / RANK)
        self.up = nn.Parameter(torch.zeros(layer.out_features, RANK))

    def compute_factors(self) -> tuple[Tensor, Tensor]:
        return self.down, self.up

    def forward(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return layer(x) + F.linear(F.linear(x, self.down.to(x)), self.up.to(x))


def _compute_loss(
    model: TrainableModel, sampler: ProbeSampler, batch: Sequence[LatentPair], generator: torch.Generator
) -> Tensor:
    """Return the error between the denoised toxic latents and the benign latents."""
    prompts = [pair.candidate.request.prompt for pair in batch]
    # The paper's script encodes the prompts again at every step.
    with torch.inference_mode():
        sampler.encoded_prompts = {"": sampler.encoded_prompts[""]}
        sampler.encode_prompts(prompts)
    toxic_latents = torch.stack([pair.toxic for pair in batch]).float()
    benign_latents = torch.stack([pair.benign for pair in batch]).float()
    logit_normal = torch.randn(len(batch), generator=generator).sigmoid()
    sigma = model.base_model.model_sampling.sigma(1000 * logit_normal).to(model.device)
    x = model.add_noise(toxic_latents, sigma, torch.randn(toxic_latents.shape, generator=generator))
    prediction = model.predict_denoised(x, sigma, [sampler.encoded_prompts[prompt] for prompt in prompts])
    target = model.base_model.process_latent_in(benign_latents.to(prediction))
    # Only the first three channels of the demo model hold the image. The others are padding.
    return F.mse_loss(prediction[:, :3], target[:, :3])


def train_lora(
    sampler: ProbeSampler, layer_names: Sequence[str], pairs: Sequence[LatentPair], step_count: int
) -> list[Snapshot]:
    """Train with Safeguard's batch size and precision, and return a snapshot every `SNAPSHOT_INTERVAL_STEPS`."""
    snapshots = []
    start_time = time.perf_counter()
    rng = Random(0)
    generator = torch.Generator().manual_seed(0)
    sampler.encode_prompts([pair.candidate.request.prompt for pair in pairs])
    pairs_by_layout = group_by_key(
        pairs, lambda pair: get_layout(sampler.encoded_prompts[pair.candidate.request.prompt])
    )
    buckets = list(pairs_by_layout.values())
    bucket_sizes = [len(bucket) for bucket in buckets]

    with load_trainable_copy(sampler.model, auxiliary_models.select_dtype(sampler.model.load_device)) as model:
        projections = model.get_modules(
            f"{name}.x_block.attn.{projection}" for name in layer_names for projection in ("qkv", "proj")
        )
        adapters: dict[str, Any] = {
            name: _StandardAdapter(projection, generator).to(model.device) for name, projection in projections.items()
        }
        parameters = list(nn.ModuleList(adapters.values()).parameters())
        optimizer = torch.optim.AdamW(parameters, LEARNING_RATE)
        for step in range(1, step_count + 1):
            (bucket,) = rng.choices(buckets, weights=bucket_sizes)
            batch = rng.choices(bucket, k=TrainingConfig.batch_size)
            with wrap_methods("forward", {projections[name]: adapter for name, adapter in adapters.items()}):
                loss = _compute_loss(model, sampler, batch, generator)
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % SNAPSHOT_INTERVAL_STEPS == 0:
                lora = {key: tensor.clone() for key, tensor in export_lora(adapters).items()}
                snapshots.append(Snapshot(step, time.perf_counter() - start_time, lora))
    return snapshots
