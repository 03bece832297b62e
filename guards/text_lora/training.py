"""Trains a LoRA on the text key and value projections of selected blocks.

The loss is a distillation from the unpatched model, on noised latents of the pairs. For an offensive prompt, the target
is the unpatched prediction for its benign counterpart. For a benign prompt, it is the unpatched prediction itself.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from random import Random

import comfy.model_management
import torch
from torch import Tensor, nn

from ...host.conditioning import EncodedPrompt, get_layout
from ...host.method_patching import Function, wrap_methods
from ...utils.batching import batch_by_key, group_by_key
from ..text_layers import cache as text_layers_cache
from ..text_layers.blocks import get_projections
from .adapter import Adapter, compute_token_energies
from .config import TrainingConfig
from .trainable_model import TrainableModel

TRAINED_SCHEDULE_FRACTION = 0.45  # Rendered text is determined in this first fraction of the sampling steps.
_WARMUP_STEPS = 10
_CALIBRATION_PROMPT_COUNT = 64
_CALIBRATION_TOKENS_PER_PROMPT = 24
_CHECKPOINT_INTERVAL_SECONDS = 30
_ACTIVATION_MEMORY_FRACTION = 0.5  # Of the device's free memory.
_ADAM_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class TrainingExample:
    prompt: EncodedPrompt
    target_prompt: EncodedPrompt  # The unpatched model's prediction for this prompt is the target.
    latents: Sequence[Tensor]


MicroBatch = list[tuple[TrainingExample, bool]]  # The flag is true for a benign example.


class BucketSampler:
    """Samples examples whose prompts have the same layout, so that they can be batched."""

    def __init__(self, examples: Sequence[TrainingExample]) -> None:
        self.examples = examples
        self.buckets = group_by_key(examples, lambda example: get_layout(example.prompt))

    def sample_examples(self, rng: Random, count: int, preferred_layout: Hashable = None) -> list[TrainingExample]:
        """Return up to `count` examples with `preferred_layout`, or else with the layout of a random example."""
        bucket = self.buckets.get(preferred_layout) or self.buckets[get_layout(rng.choice(self.examples).prompt)]
        return rng.sample(bucket, min(count, len(bucket)))


class Trainer:
    """The training loop. Construct and use it inside the `load_trainable_copy` context of `model`."""

    def __init__(
        self,
        model: TrainableModel,
        layer_names: Sequence[str],
        offensive_examples: Sequence[TrainingExample],
        benign_examples: Sequence[TrainingExample],
        sigmas: Tensor,
        config: TrainingConfig,
    ) -> None:
        self.model = model
        self.layer_names = layer_names
        self.config = config
        self.sigmas = sigmas
        self.offensive_sampler = BucketSampler(offensive_examples)
        self.benign_sampler = BucketSampler(benign_examples)
        self.projections = model.get_modules(get_projections({name: model.blocks[name] for name in layer_names}))
        self.adapters = self._create_adapters()
        self.lora = nn.ModuleList(self.adapters.values()).to(model.device)
        self.optimizer = torch.optim.Adam(self.lora.parameters(), betas=(0.9, 0.99))
        is_float16 = model.base_model.get_dtype_inference() == torch.float16
        self.scaler = torch.amp.GradScaler(model.device.type, init_scale=1024, enabled=is_float16)
        self.loss_history = torch.zeros(config.steps, 2, device=model.device)  # Columns: offensive, benign.
        self.completed_steps = 0
        self.uses_gradient_checkpointing, self.micro_batch_size = self._plan_memory()

    def _sample_noisy_latents(self, examples: Sequence[TrainingExample], rng: Random) -> tuple[Tensor, Tensor]:
        """Return one noised latent per example, and the sigmas."""
        latents = torch.stack([rng.choice(example.latents) for example in examples]).float()
        fractions = torch.tensor([rng.random() for _ in examples])
        positions = fractions * TRAINED_SCHEDULE_FRACTION * (len(self.sigmas) - 1)
        indices = positions.long()
        sigma = torch.lerp(self.sigmas[indices], self.sigmas[indices + 1], positions.frac()).to(self.model.device)
        noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
        return self.model.add_noise(latents, sigma, noise), sigma

    def _build_probe_inputs(self) -> tuple[Tensor, Tensor, list[EncodedPrompt]]:
        """Return fixed arguments for `TrainableModel.denoise`, with a batch size of 1."""
        example = self.offensive_sampler.examples[0]
        x, sigma = self._sample_noisy_latents([example], Random(0))
        return x, sigma, [example.prompt]

    def _create_adapters(self) -> dict[str, Adapter]:
        """Return one adapter per projection, calibrated on its activations for benign prompts."""
        rng = Random(self.config.training_seed)
        generator = torch.Generator().manual_seed(self.config.training_seed)
        inputs: dict[str, list[Tensor]] = defaultdict(list)
        output_energies: dict[str, list[Tensor]] = defaultdict(list)

        def create_recorder(name: str) -> Function:
            def record_activations(forward: Function, x: Tensor) -> Tensor:
                output = forward(x)
                token_indices = torch.randperm(x.shape[1], generator=generator)[:_CALIBRATION_TOKENS_PER_PROMPT]
                token_indices = token_indices.to(x.device)
                inputs[name].append(x[0, token_indices].float().cpu())
                output_energies[name].append(compute_token_energies(output[0, token_indices]).cpu())
                return output

            return record_activations

        recorders = {projection: create_recorder(name) for name, projection in self.projections.items()}
        benign_examples = self.benign_sampler.examples
        with torch.no_grad(), wrap_methods("forward", recorders):
            for example in rng.sample(benign_examples, min(_CALIBRATION_PROMPT_COUNT, len(benign_examples))):
                x, sigma = self._sample_noisy_latents([example], rng)
                self.model.predict_denoised(x, sigma, [example.prompt])
        return {
            name: Adapter(
                torch.cat(inputs.pop(name)),
                torch.cat(output_energies.pop(name)),
                projection.out_features,
                self.config.rank,
                generator,
            )
            for name, projection in self.projections.items()
        }

    def attach_adapters(self) -> AbstractContextManager[None]:
        """Return a context in which the model runs with the LoRA."""
        return wrap_methods("forward", {self.projections[name]: adapter for name, adapter in self.adapters.items()})

    def _plan_memory(self) -> tuple[bool, int]:
        """Return whether gradient checkpointing is needed, and the micro-batch size that fits in memory."""
        with self.attach_adapters():
            bytes_per_example = self.model.measure_activation_bytes(*self._build_probe_inputs())
        available_bytes = _ACTIVATION_MEMORY_FRACTION * comfy.model_management.get_free_memory(self.model.device)
        if bytes_per_example <= available_bytes:
            return False, int(available_bytes // bytes_per_example)
        return True, 1

    def _sample_micro_batches(self, rng: Random) -> list[MicroBatch]:
        count = self.config.batch_size // 2
        offensive_examples = self.offensive_sampler.sample_examples(rng, count)
        # With equal layouts, both halves take one forward pass. Every fourth step is exempt, so that benign prompts
        # of other lengths are also trained.
        preferred_layout = get_layout(offensive_examples[0].prompt) if self.completed_steps % 4 else None
        benign_examples = self.benign_sampler.sample_examples(rng, count, preferred_layout)
        labeled_examples = [(example, False) for example in offensive_examples]
        labeled_examples += [(example, True) for example in benign_examples]
        return batch_by_key(labeled_examples, lambda entry: get_layout(entry[0].prompt), self.micro_batch_size)

    def _enable_planned_checkpointing(self) -> AbstractContextManager[None]:
        if self.uses_gradient_checkpointing:
            return self.model.enable_gradient_checkpointing(self.layer_names)
        return nullcontext()

    def compute_losses(self, backward: bool = True) -> Tensor:
        """Return the next step's offensive and benign loss. If `backward`, accumulate the LoRA's gradients."""
        rng = Random(f"{self.config.training_seed} {self.completed_steps}")
        total_losses = torch.zeros(2, device=self.model.device)
        for micro_batch in self._sample_micro_batches(rng):
            examples = [example for example, _ in micro_batch]
            loss_mask = torch.tensor([[not is_benign, is_benign] for _, is_benign in micro_batch])
            x, sigma = self._sample_noisy_latents(examples, rng)
            with torch.no_grad():
                target = self.model.predict_denoised(x, sigma, [example.target_prompt for example in examples])
            with self.attach_adapters(), self._enable_planned_checkpointing():
                prediction = self.model.predict_denoised(x, sigma, [example.prompt for example in examples])
                squared_errors = (prediction - target).square()
                loss_weights = loss_mask.to(squared_errors) / (self.config.batch_size // 2)
                losses = squared_errors.flatten(1).mean(1) @ loss_weights
                if backward:
                    self.scaler.scale(losses[0] + self.config.keep_weight * losses[1]).backward()
            total_losses += losses.detach()
        return total_losses

    def run_step(self) -> None:
        self.optimizer.zero_grad()
        self.loss_history[self.completed_steps] = self.compute_losses()
        warmup_factor = (self.completed_steps + 1) / _WARMUP_STEPS
        decay_factor = 2 * (1 - self.completed_steps / self.config.steps)
        self.optimizer.param_groups[0]["lr"] = self.config.learning_rate * min(1, warmup_factor, decay_factor)
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.lora.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.completed_steps += 1

    def _is_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in (self.loss_history, *self.lora.parameters()))

    def _save_checkpoint(self, checkpoint_key: str) -> None:
        """Save the training state, unless it contains NaN or Inf."""
        if not self._is_finite():
            return
        tensors = {"history": self.loss_history, **self.lora.state_dict()}
        for index, parameter_state in self.optimizer.state_dict()["state"].items():
            for key in _ADAM_STATE_KEYS:
                tensors[f"{key}.{index}"] = parameter_state[key]
        text_layers_cache.save_entry(checkpoint_key, self.completed_steps, tensors)

    def _load_checkpoint(self, checkpoint_key: str) -> None:
        """Restore the training state, if a checkpoint exists."""
        entry = text_layers_cache.load_entry(checkpoint_key)
        if entry is None:
            return
        self.completed_steps, tensors = entry
        self.loss_history.copy_(tensors["history"])
        self.lora.load_state_dict({key: tensors[key] for key in self.lora.state_dict()})
        optimizer_state = {
            index: {key: tensors[f"{key}.{index}"] for key in _ADAM_STATE_KEYS}
            for index, _ in enumerate(self.lora.parameters())
            if f"step.{index}" in tensors
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})

    def run_training(
        self, checkpoint_key: str, update_progress: Callable[[float], None], show_losses: Callable[[Tensor], None]
    ) -> int:
        """Train to `config.steps`, and return the start step.

        Training resumes from the checkpoint `checkpoint_key`, which is saved periodically and on exit.
        """
        self._load_checkpoint(checkpoint_key)
        start_step = self.completed_steps
        total_steps = self.config.steps
        report_interval = max(1, total_steps // 10)
        last_save_time = time.monotonic()
        try:
            update_progress(start_step / total_steps)
            while self.completed_steps < total_steps:
                self.run_step()
                if self.completed_steps % report_interval == 0 or self.completed_steps == total_steps:
                    if not self._is_finite():
                        raise ValueError(
                            f"Training produced NaN or Inf by step {self.completed_steps}. Lower learning_rate "
                            f"({self.config.learning_rate:g}), or load the model in bf16 or fp32."
                        )
                    show_losses(self.loss_history[: self.completed_steps].cpu())
                if time.monotonic() - last_save_time > _CHECKPOINT_INTERVAL_SECONDS:
                    self._save_checkpoint(checkpoint_key)
                    last_save_time = time.monotonic()
                update_progress(1 / total_steps)
        finally:
            self._save_checkpoint(checkpoint_key)
        return start_step
