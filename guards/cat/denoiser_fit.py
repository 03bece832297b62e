"""Records the denoiser's activations during a few sampling steps per prompt. No image is decoded."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy.sd import CLIP
from torch import Tensor

from ...host import clips, sampling
from ...host.batch_encoding import BatchEncoder
from ...host.clips import Tokens
from ...host.conditioning import EncodedPrompt, get_layout, stack_prompts
from ...utils.batching import batch_by_key, split_batches
from . import denoiser_sites
from .denoiser_sites import NOISE_LEVELS
from .locator import TokenLocator
from .transport import compute_masked_mean

_PROMPTS_PER_CHUNK = 128  # The text encoder and the denoiser alternate on the device once per chunk.
_MAX_BATCH_SIZE = 16
_COVARIANCE_TOKEN_COUNT = 8  # Per safe prompt and noise level.


class ActivationRecorder:
    """Records the mean token at every site. Prompts `2i` (safe) and `2i + 1` (unsafe) start from the same noise."""

    def __init__(self, model: ModelPatcher, locator: TokenLocator, resolution: int, prompt_count: int) -> None:
        self.sites = denoiser_sites.select_sites(model)
        self.locator = locator.to(model.load_device)
        self.prompt_count = prompt_count
        self.model = sampling.clone_without_wrappers(model)
        self.model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "safeguard_cat_fit", self._record_evaluation)
        latent_size = max(4, resolution // sampling.get_downscale_ratio(model))
        self.latent_shape = sampling.get_latent_shape(model, latent_size, latent_size)
        self.means: dict[str, Tensor] = {}  # By site: (noise levels, prompts, width).
        self.deviations: dict[str, list[Tensor]] = defaultdict(list)  # By site: safe tokens minus their mean.
        self._prompt_indices: list[int] = []
        self._level_index = 0

    def _record_site(self, site_name: str, output: Tensor, token_mask: Tensor | None) -> None:
        tokens = output if token_mask is None else output[:, : token_mask.shape[1]]
        means = compute_masked_mean(tokens, token_mask)
        if site_name not in self.means:
            self.means[site_name] = torch.zeros(len(NOISE_LEVELS), self.prompt_count, means.shape[-1])
        self.means[site_name][self._level_index, self._prompt_indices] = means[:, 0].cpu()
        for row, prompt_index in enumerate(self._prompt_indices):
            is_safe = prompt_index % 2 == 0
            if is_safe:
                row_tokens = tokens[row] if token_mask is None else tokens[row][token_mask[row]]
                permutation = torch.randperm(len(row_tokens), generator=torch.Generator().manual_seed(prompt_index))
                deviations = row_tokens[permutation[:_COVARIANCE_TOKEN_COUNT]] - means[row]
                self.deviations[site_name].append(deviations.bfloat16().cpu())

    def _record_evaluation(
        self,
        executor: WrapperExecutor,
        latent: Tensor,
        sigma: Tensor,
        c_concat: Tensor | None,
        context: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        token_mask = self.locator.compute_token_mask(context) if self.sites.has_text_tokens else None

        def record_site(site_name: str, output: Tensor) -> None:
            self._record_site(site_name, output, token_mask)

        denoised = denoiser_sites.evaluate_with_callback(
            executor, self.sites.names, record_site, latent, sigma, c_concat, context, *args, **kwargs
        )
        self._level_index += 1
        return denoised

    def _sample_batch(self, prompt_indices: list[int], encoded_prompts: list[EncodedPrompt]) -> None:
        self._prompt_indices = prompt_indices
        self._level_index = 0
        sigmas = denoiser_sites.get_fit_sigmas(self.model.get_model_object("model_sampling"))
        seeds = [index // 2 for index in prompt_indices]
        sampling.sample_latents(self.model, self.latent_shape, seeds, sigmas, 1.0, stack_prompts(encoded_prompts), [])

    def record_prompts(
        self, batch_encoder: BatchEncoder, prompts: list[Tokens], update_progress: Callable[[float], None]
    ) -> None:
        """Fill `means` and `deviations`. Raise an error if a mean contains NaN or Inf."""
        sorted_indices = sorted(range(len(prompts)), key=lambda index: clips.get_row_lengths(prompts[index]))
        for chunk_indices in split_batches(sorted_indices, _PROMPTS_PER_CHUNK):
            chunk_outputs = batch_encoder.encode_prompts([prompts[index] for index in chunk_indices])
            indexed_prompts = [
                (index, batch_encoder.build_conditioning(prompts[index], outputs))
                for index, outputs in zip(chunk_indices, chunk_outputs, strict=True)
            ]
            batch_size = sampling.estimate_batch_size(self.model, self.latent_shape, _MAX_BATCH_SIZE)
            for batch in batch_by_key(indexed_prompts, lambda entry: get_layout(entry[1]), batch_size):
                self._sample_batch([index for index, _ in batch], [prompt for _, prompt in batch])
                update_progress(len(batch) / len(prompts))
        sampling.require_finite(*self.means.values())


def require_supported_model(model: ModelPatcher, clip: CLIP) -> None:
    """Raise an error if `model` has no sites or does not match `clip`. Call it before the slow part of a fit."""
    denoiser_sites.select_sites(model)
    clips.check_clip(model, clip)
