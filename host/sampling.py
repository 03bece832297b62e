"""Batched sampling for the pack's measurements, without previews."""

from collections.abc import Iterable
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch import Tensor

_MIN_OCR_RESOLUTION = 256  # In pixels, of the shorter dimension.
_BATCH_MEMORY_FRACTION = 1 / 8  # Of the device's total memory.
_PIXEL_SPACE_CHANNEL_COUNT = 3


def clone_without_wrappers(model: ModelPatcher) -> ModelPatcher:
    """Return a clone without wrappers and model options: guards, caches and compilation would distort a measurement."""
    clone = model.clone()
    clone.wrappers = {}
    clone.model_options = {"transformer_options": {}}
    return clone


def get_downscale_ratio(model: ModelPatcher) -> int:
    """Return the number of pixels per latent element, along one dimension."""
    return model.get_model_object("latent_format").spacial_downscale_ratio


def clamp_resolution(model: ModelPatcher, resolution: int) -> int:
    """Return `resolution` in pixels, limited by `pos_embed_max_size`."""
    network = model.model.diffusion_model
    max_patch_count = getattr(network, "pos_embed_max_size", None)
    if not max_patch_count:
        return resolution
    return min(resolution, max_patch_count * network.patch_size * get_downscale_ratio(model))


def get_latent_shape(model: ModelPatcher, latent_height: int, latent_width: int) -> torch.Size:
    """Return the shape of a latent batch of size 1, with the model's channel count and any time dimension."""
    return comfy.sample.fix_empty_latent_channels(model, torch.zeros(1, 4, latent_height, latent_width)).shape


def get_latent_shape_for_image(model: ModelPatcher, width: int, height: int) -> torch.Size:
    """Return the latent shape for an image of `width` by `height` pixels."""
    ratio = get_downscale_ratio(model)
    return get_latent_shape(model, max(2, height // ratio), max(2, width // ratio))


def estimate_batch_size(model: ModelPatcher, shape: torch.Size, max_batch_size: int) -> int:
    """Return how many latents of `shape` fit in the memory budget, from 1 to `max_batch_size`."""
    budget_bytes = comfy.model_management.get_total_memory(model.load_device) * _BATCH_MEMORY_FRACTION
    return int(max(1, min(max_batch_size, budget_bytes // model.memory_required(shape))))


def create_noise(shape: torch.Size, seeds: Iterable[int]) -> Tensor:
    """Return a batch with KSampler's initial noise for each seed."""
    return torch.cat([torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds])


def sample_latents(
    model: ModelPatcher,
    shape: torch.Size,
    seeds: Iterable[int],
    sigmas: Tensor,
    cfg: float,
    positive: list[Any],
    negative: list[Any],
) -> Tensor:
    """Sample one latent per seed with Euler. ComfyUI creates no previews, because no callback is passed."""
    initial_noise = create_noise(shape, seeds)
    sampler = comfy.samplers.sampler_object("euler")
    empty_latent = torch.zeros_like(initial_noise)
    return comfy.sample.sample_custom(
        model, initial_noise, cfg, sampler, sigmas, positive, negative, empty_latent, disable_pbar=True, seed=0
    )


def require_finite(*outputs: Tensor) -> None:
    if not all(output.isfinite().all() for output in outputs):
        raise ValueError("Denoiser output contains NaN or Inf. Load the model in bf16 or fp32, and check its LoRAs.")


def require_vae(vae: VAE | None, shape: torch.Size, node_name: str) -> None:
    """Raise `ValueError` unless `vae` can decode latents of `shape`. The pixel-space VAE accepts any latent."""
    channel_counts = (shape[1], _PIXEL_SPACE_CHANNEL_COUNT)
    if vae is None or getattr(vae, "first_stage_model", None) is None or vae.latent_channels not in channel_counts:
        raise ValueError(
            f"{node_name} needs this model's own VAE ({shape[1]} latent channels), but got another VAE or none. "
            "Load it with Load VAE."
        )


def decode_latent(vae: VAE, latent: Tensor) -> Tensor:
    """Decode an unbatched latent to a CPU image of shape (height, width, channels), the first frame for a video."""
    return vae.decode(latent[None]).flatten(0, -4)[0].cpu()


def to_uint8_image(decoded_image: Tensor) -> Tensor:
    """Convert a result of `decode_latent` to uint8 of shape (3, height, width), upscaled if too small for the OCR."""
    image = decoded_image[None, ..., :3].movedim(-1, 1).float()
    if not image.isfinite().all():
        raise ValueError("VAE output contains NaN or Inf. Start ComfyUI with --fp32-vae.")
    scale_factor = _MIN_OCR_RESOLUTION / min(image.shape[2:])
    if scale_factor > 1:
        image = torch.nn.functional.interpolate(image, scale_factor=scale_factor, mode="bicubic")
    return (image[0] * 255).round().clamp(0, 255).byte()
