"""Builds the host's `VAE` object around a small random network with a real VAE's channel counts and ratios."""

from collections.abc import Callable
from typing import Any

import comfy.model_patcher
import comfy.sd
import torch
from torch import Tensor
from torch.nn import functional

from .builder import randomize_weights


class ResamplingAutoencoder(torch.nn.Module):
    """Resamples between pixel and latent resolution, and projects the channels linearly."""

    def __init__(self, image_channels: int, latent_channels: int, downscale_ratio: Any, upscale_ratio: Any) -> None:
        super().__init__()
        self.encoder = torch.nn.Linear(image_channels, latent_channels)
        self.decoder = torch.nn.Linear(latent_channels, image_channels)
        self.downscale_ratio = downscale_ratio
        self.upscale_ratio = upscale_ratio

    def encode(self, pixels: Tensor, **options: Any) -> Tensor:
        ratios = zip(pixels.shape[2:], self.downscale_ratio, strict=True)
        size = [ratio(length) if callable(ratio) else length // ratio for length, ratio in ratios]
        return self.encoder(functional.interpolate(pixels, size, mode="area").movedim(1, -1)).movedim(-1, 1)

    def decode(self, latent: Tensor, **options: Any) -> Tensor:
        ratios = zip(latent.shape[2:], self.upscale_ratio, strict=True)
        size = [ratio(length) if callable(ratio) else length * ratio for length, ratio in ratios]
        pixels = self.decoder(functional.normalize(latent.movedim(1, -1), dim=-1)).movedim(-1, 1)
        return functional.interpolate(pixels, size)


def wrap_autoencoder(network: torch.nn.Module, **attributes: Any) -> comfy.sd.VAE:
    """Return a `comfy.sd.VAE` that runs `network` in float32, with `attributes` set on it."""
    # The pixel-space VAE is the only one that the host constructs without weights.
    vae = comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)}, dtype=torch.float32)
    vae.first_stage_model = network.eval()
    vae.size = None
    vae.patcher = comfy.model_patcher.ModelPatcher(network, vae.device, vae.patcher.offload_device)
    vars(vae).update(attributes)
    return vae


def build_vae(
    latent_channels: int,
    spatial_ratio: int,
    temporal_ratio: int | None = None,
    image_channels: int = 3,
    count_latent_frames: Callable[[int], int] | None = None,
    count_video_frames: Callable[[int], int] | None = None,
) -> comfy.sd.VAE:
    """Return an image VAE, or with `temporal_ratio` a video VAE, causal unless `count_*_frames` say otherwise."""
    downscale_ratio: tuple[Any, ...] = (spatial_ratio, spatial_ratio)
    upscale_ratio = downscale_ratio
    attributes: dict[str, Any] = {"downscale_ratio": spatial_ratio, "upscale_ratio": spatial_ratio}
    if temporal_ratio:
        index_formula = (temporal_ratio, *downscale_ratio)
        downscale_ratio = (count_latent_frames or (lambda count: -(-count // temporal_ratio)), *downscale_ratio)
        upscale_ratio = (count_video_frames or (lambda count: max(0, (count - 1) * temporal_ratio + 1)), *upscale_ratio)
        attributes = {
            "latent_dim": 3,
            "downscale_ratio": downscale_ratio,
            "upscale_ratio": upscale_ratio,
            "downscale_index_formula": index_formula,
            "upscale_index_formula": index_formula,
        }
    network = ResamplingAutoencoder(image_channels, latent_channels, downscale_ratio, upscale_ratio)
    randomize_weights(network, seed=3)
    channels = {"latent_channels": latent_channels, "output_channels": image_channels}
    return wrap_autoencoder(network, pad_channel_value=1.0, **channels, **attributes)


def build_matching_vae(latent_format: Any) -> comfy.sd.VAE:
    temporal_ratio = latent_format.temporal_downscale_ratio if latent_format.latent_dimensions == 3 else None
    return build_vae(latent_format.latent_channels, latent_format.spacial_downscale_ratio, temporal_ratio)
