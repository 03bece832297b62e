"""The other image model classes that official templates use."""

from typing import Any

import torch
from comfy import supported_models
from comfy.sd import VAE

from . import image_flux_specs, image_qwen_specs, image_synthetic_specs
from .spec import PipelineSpec, build_unet_config
from .vae import build_vae

SPECS: dict[str, PipelineSpec] = image_qwen_specs.SPECS | image_flux_specs.SPECS | image_synthetic_specs.SPECS


def _initialize_seedvr2_conditioning(denoiser: Any) -> None:
    """SeedVR2's checkpoint stores two fixed text embeddings, which `SeedVR2Conditioning` outputs."""
    generator = torch.Generator().manual_seed(0)
    for buffer in (denoiser.positive_conditioning, denoiser.negative_conditioning):
        buffer.copy_(torch.randn(buffer.shape, generator=generator))


def _build_seedvr2_vae() -> VAE:
    vae = build_vae(latent_channels=16, spatial_ratio=8, temporal_ratio=4)
    vae.crop_input = False  # `SeedVR2Preprocess` outputs a 5D tensor, whose frame axis the host would crop
    return vae


# Denoisers that take no prompt. Their pipelines have no `clip`.
PROMPTLESS_SPECS = {
    "SeedVR2": PipelineSpec(
        supported_models.SeedVR2,
        {
            "image_model": "seedvr2",
            "vid_dim": 64,
            "heads": 2,
            "head_dim": 32,
            "rope_dim": 32,
            "num_layers": 2,
            "mm_layers": 1,
            "norm_eps": 1e-5,
            "mlp_type": "swiglu",
            "vid_out_norm": True,
        },
        tokenizer_class=None,
        encoder_class=None,
        encoders={},
        latent_shape=(16, 1, 8, 8),
        initialize_buffers=_initialize_seedvr2_conditioning,
        build_vae=_build_seedvr2_vae,
        filename_pattern=r"^seedvr2_\db",
    ),
    # `LotusConditioning` outputs a fixed embedding that is 1024 wide.
    "Lotus": PipelineSpec(
        supported_models.LotusD,
        build_unet_config(64, [1, 1], [0, 1], res_block_count=1, context_dim=1024)
        | {"use_linear_in_transformer": True, "adm_in_channels": 4},
        tokenizer_class=None,
        encoder_class=None,
        encoders={},
        latent_shape=(4, 8, 8),
        filename_pattern=r"^lotus-depth",
    ),
}
