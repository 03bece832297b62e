"""Small instances of ComfyUI's models with seeded random weights. Call `comfyui.import_host` before importing this."""

from dataclasses import replace
from functools import cache

import comfy.cldm.cldm
import comfy.controlnet
import comfy.ops
import torch
from comfy import model_management

from . import core_specs, image_specs, variant_specs, video_specs
from .builder import build_model_config, load_pipeline, randomize_weights
from .core_specs import SD15
from .spec import Pipeline, build_unet_config

SPECS = core_specs.SPECS | variant_specs.SPECS | image_specs.SPECS | video_specs.SPECS
FAMILIES = tuple(core_specs.SPECS)


@cache
def get_small_pipeline(family: str) -> Pipeline:
    """Return the cached pipeline for a key of `SPECS`. It is a few layers deep, with the real tokenizer and padding."""
    return load_pipeline(SPECS[family])


def build_small_pipeline(family: str, dtype: torch.dtype | None = None, seed: int = 0) -> Pipeline:
    """Return an uncached `get_small_pipeline(family)`, optionally with another `dtype` or other weights."""
    return load_pipeline(replace(SPECS[family], dtype=dtype, seed=seed))


@cache
def get_small_inpainting_sd15() -> Pipeline:
    """Return a pipeline whose denoiser takes `concat_latent_image` and `concat_mask` conditioning."""
    return load_pipeline(replace(SD15, denoiser=SD15.denoiser | {"in_channels": 9}))


def build_full_size_sd15() -> Pipeline:
    """Return a pipeline with the real UNet and CLIP-L shapes. Not cached, since it takes about 4 GB in float32."""
    denoiser = build_unet_config(320, [1, 2, 4, 4], [1, 1, 1, 0], res_block_count=2, context_dim=768)
    return load_pipeline(replace(SD15, denoiser=denoiser, encoders={}, latent_shape=(4, 16, 16)))


@cache
@torch.inference_mode()
def get_small_controlnet() -> comfy.controlnet.ControlNet:
    """Return a ControlNet for the small SD1.5 models."""
    config = build_model_config(SD15)
    cast_dtype = config.manual_cast_dtype
    with torch.random.fork_rng(devices=[]):
        network = comfy.cldm.cldm.ControlNet(
            **config.unet_config,
            hint_channels=3,
            device=model_management.unet_offload_device(),
            operations=comfy.ops.pick_operations(config.unet_config["dtype"], cast_dtype),
        )
    randomize_weights(network, seed=2)
    # A SiLU halves a small input, and the hint passes through seven of them without normalization.
    for convolution in network.input_hint_block[::2]:
        convolution.weight.copy_(1.7 * convolution.weight.float())
    return comfy.controlnet.ControlNet(
        network, load_device=model_management.get_torch_device(), manual_cast_dtype=cast_dtype
    )
