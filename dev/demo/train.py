"""Trains the demo model: ComfyUI's MMDiT as a rectified flow in pixel space, conditioned on frozen t5-base."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from tqdm import tqdm

from ...demo import files
from ...models.weights import fetch_files
from ...utils.batching import group_by_key, split_batches
from .. import comfyui
from ..environment import RUNTIME_DIRECTORY
from . import model, precision, rendering
from .captions import EMPTY_CAPTION, Caption, generate_training_captions, sample_scene
from .network import HIDDEN_SIZE, build_network, save_network

if TYPE_CHECKING:
    from comfy.ldm.modules.diffusionmodules.mmdit import MMDiT
    from comfy.sd import CLIP

SEED = 0
DEFAULT_STEP_COUNT = 2_400
WARMUP_STEP_COUNT = 50
# SD3 has no padding mask, so the captions of a micro-batch have equal token counts. A step accumulates several.
MICRO_BATCH_COUNT = 3
MICRO_BATCH_SIZE = 20
UNCONDITIONAL_BATCH_SIZE = 6
ENCODING_BATCH_SIZE = 128
CLASSIFICATION_LOSS_WEIGHT = 0.2

TrainingExample = tuple[Caption, Tensor]  # a caption and its T5 embedding


def load_text_encoder() -> "CLIP":
    import comfy.sd

    fetch_files([files.T5_DOWNLOAD], model.T5_PATH.parent)
    clip = comfy.sd.load_clip(
        [str(model.T5_PATH)], clip_type=comfy.sd.CLIPType.STABLE_AUDIO, model_options={"dtype": torch.bfloat16}
    )
    clip.set_tokenizer_option("t5base_min_length", 1)
    return clip


@torch.no_grad()
def encode_captions(captions: list[Caption], clip: "CLIP") -> list[list[TrainingExample]]:
    """Return the captions with their embeddings, in buckets of equal token count, shortest first."""
    token_ids = {
        caption: [token_id for token_id, _ in clip.tokenize(caption.request.prompt)["t5base"][0]]
        for caption in captions
    }
    captions_by_length = group_by_key(captions, lambda caption: len(token_ids[caption]))
    buckets = []
    with tqdm(total=len(captions), desc="Encoding", mininterval=5) as progress_bar, precision.create_autocast_context():
        for token_count in sorted(captions_by_length):
            bucket: list[TrainingExample] = []
            for batch in split_batches(captions_by_length[token_count], ENCODING_BATCH_SIZE):
                embeddings = clip.cond_stage_model.t5base([token_ids[caption] for caption in batch])[0].bfloat16()
                bucket += zip(batch, embeddings, strict=True)
                progress_bar.update(len(batch))
            buckets.append(bucket)
    return buckets


def iterate_micro_batches(buckets: list[list[TrainingExample]], rng: Random) -> Iterator[list[TrainingExample]]:
    """Yield micro-batches without end, shuffling `buckets` in place for every epoch."""
    while True:
        epoch = []
        for bucket in buckets:
            rng.shuffle(bucket)
            epoch += split_batches(bucket, MICRO_BATCH_SIZE)
        rng.shuffle(epoch)
        yield from epoch


def sample_sigmas(count: int) -> Tensor:
    """Return mostly high noise levels. In pixel space, an image's content is determined between sigma 1 and 0.85."""
    timesteps = torch.rand(count) * 0.98 + 0.04
    shift = torch.where(torch.rand(count) < 0.65, 12.0, 2.0)
    return (shift * timesteps / (1 + (shift - 1) * timesteps)).clamp(max=1)


def _build_patch_labels(scenes: list[rendering.Scene]) -> Tensor:
    """Return the class of every patch, shaped (len(scenes), 32). The letter classes follow the icon classes."""
    icon_indices, letter_indices = zip(*map(rendering.get_tile_indices, scenes), strict=True)
    icon_row = torch.tensor(icon_indices).repeat_interleave(2, dim=1)
    letter_row = torch.tensor(letter_indices) + len(rendering.ICON_NAMES)
    return torch.cat([icon_row, icon_row, letter_row, letter_row], dim=1)


class TrainingLoss(nn.Module):
    """The flow-matching loss, and an auxiliary loss that speeds up learning.

    The auxiliary loss comes from a linear head that classifies every patch's icon or letter. The head is not saved.
    """

    def __init__(self, network: "MMDiT") -> None:
        from comfy.latent_formats import SD3

        super().__init__()
        self.network = network
        self.latent_format = SD3()
        self.head = nn.Linear(HIDDEN_SIZE, len(rendering.ICON_NAMES) + len(rendering.LETTER_NAMES))
        network.joint_blocks[-2].register_forward_hook(self._store_image_features)

    def _store_image_features(self, _block: nn.Module, _inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        self.image_features = output[1]

    def forward(self, examples: list[TrainingExample], rng: Random) -> Tensor:
        """Return the flow loss and the classification loss, both summed over `examples`."""
        scenes = [sample_scene(rng, caption) for caption, _ in examples]
        pixels = torch.from_numpy(np.stack([rendering.render_scene(scene) for scene in scenes]))
        latents = self.latent_format.process_in(rearrange(pixels, "b h w c -> b c h w") * 2 - 1)
        noise = torch.randn_like(latents)
        sigmas = sample_sigmas(len(latents))
        noisy_latents = torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1))
        context = torch.stack([embedding for _, embedding in examples]).float()
        velocity = self.network(noisy_latents, sigmas * 1000, context=context)

        logits = self.head(self.image_features).flatten(0, 1)
        classification_loss = F.cross_entropy(logits, _build_patch_labels(scenes).flatten())
        flow_loss = F.mse_loss(velocity.float(), noise - latents)
        return torch.stack([flow_loss, classification_loss]) * len(examples)


def build_optimizers(loss_module: TrainingLoss) -> list[torch.optim.Optimizer]:
    """Return Muon for the hidden weight matrices, and AdamW for all other parameters."""
    hidden_matrices: list[Tensor] = []
    other_parameters: list[Tensor] = []
    for name, parameter in loss_module.named_parameters():
        if parameter.ndim == 2 and any(part in name for part in (".attn.", ".mlp.fc", "context_embedder")):
            hidden_matrices.append(parameter)
        else:
            other_parameters.append(parameter)
    return [
        torch.optim.Muon(hidden_matrices, lr=3e-3, weight_decay=0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, lr=1.5e-3, betas=(0.9, 0.98), weight_decay=0, fused=True),
    ]


def train_network(buckets: list[list[TrainingExample]], step_count: int) -> nn.Module:
    """Return a trained network. The first of `buckets` must contain only `EMPTY_CAPTION`."""

    def get_learning_rate_factor(step: int) -> float:
        return min((step + 1) / WARMUP_STEP_COUNT, 1, 1.6 * (1 - step / step_count))

    torch.manual_seed(SEED)
    rng = Random(SEED)
    loss_module = TrainingLoss(build_network())
    (unconditional_example,) = buckets[0]
    micro_batches = iterate_micro_batches(buckets[1:], rng)
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, get_learning_rate_factor)
        for optimizer in build_optimizers(loss_module)
    ]
    smoothed_losses = torch.zeros(2)
    progress_bar = tqdm(range(step_count), desc="Training", mininterval=5)
    for _ in progress_bar:
        step_batches = [next(micro_batches) for _ in range(MICRO_BATCH_COUNT)]
        step_batches.append([unconditional_example] * UNCONDITIONAL_BATCH_SIZE)
        example_count = sum(map(len, step_batches))
        with precision.create_autocast_context():
            losses = torch.stack([loss_module(batch, rng) for batch in step_batches]).sum(dim=0) / example_count
        (losses[0] + CLASSIFICATION_LOSS_WEIGHT * losses[1]).backward()
        nn.utils.clip_grad_norm_(loss_module.parameters(), 1.0)
        for scheduler in schedulers:
            with precision.create_optimizer_context():
                scheduler.optimizer.step()
            scheduler.step()
        loss_module.zero_grad()
        smoothed_losses.lerp_(losses.detach(), 0.02)
        postfix = f"flow {smoothed_losses[0]:.4f}, classification {smoothed_losses[1]:.3f}"
        progress_bar.set_postfix_str(postfix, refresh=False)
    return loss_module.network


def main() -> None:
    parser = argparse.ArgumentParser("run.py train", description=__doc__)
    parser.add_argument("--steps", type=int, default=DEFAULT_STEP_COUNT)
    parser.add_argument("--output", type=Path, default=RUNTIME_DIRECTORY / files.WEIGHTS_PATH.name)
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    start_time = time.monotonic()
    comfyui.import_host()
    buckets = encode_captions([EMPTY_CAPTION, *generate_training_captions()], load_text_encoder())
    save_network(train_network(buckets, arguments.steps), arguments.output)
    print(f"Trained in {(time.monotonic() - start_time) / 60:.0f} minutes.\n{arguments.output}")


if __name__ == "__main__":
    main()
