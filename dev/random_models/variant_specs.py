"""The variants of the core families that official templates use."""

from dataclasses import replace
from functools import partial
from typing import Any

import comfy.ops
from comfy import sdxl_clip, supported_models
from comfy.text_encoders import flux, qwen_image

from . import core_specs
from .spec import PipelineSpec, build_clip_config, build_llm_config
from .synthetic_tokenizers import MISTRAL_TOKENIZER_OVERRIDES, VOCABULARY_SIZE
from .vae import build_vae
from .vision_towers import QWEN25_VL_OVERRIDES


def _build_mistral_encoder(**options: Any) -> Any:
    # The real encoder is read after layers 10, 20 and 30.
    return flux.Flux2TEModel(clip_model=partial(flux.Mistral3_24BModel, layer=[1, 2, 3]), **options)


def _build_revision_encoder(**options: Any) -> Any:
    # Revision puts a 1280-wide image embedding instead of the pooled output, so both must have that width.
    encoder = sdxl_clip.SDXLClipModel(**options)
    transformer = encoder.clip_g.transformer
    weight = transformer.text_projection.weight
    transformer.text_projection = comfy.ops.manual_cast.Linear(weight.shape[1], 1280, bias=False, dtype=weight.dtype)
    return encoder


def _derive_spec(base: PipelineSpec, denoiser_changes: dict[str, Any], **changes: Any) -> PipelineSpec:
    return replace(base, denoiser=base.denoiser | denoiser_changes, **changes)


_SDXL = core_specs.SPECS["SDXL"]
_FLUX = core_specs.SPECS["Flux"]
_FLUX2 = core_specs.SPECS["Flux2"]
_QWEN_IMAGE_EDIT = replace(
    core_specs.SPECS["Qwen-Image"],
    encoder_class=qwen_image.QwenImageTEModel,
    host_overrides=QWEN25_VL_OVERRIDES,
    filename_pattern=r"^qwen_image_edit|^firered-image-edit",
)

SPECS = {
    "SDXL refiner": _derive_spec(
        _SDXL,
        {"context_dim": 40, "adm_in_channels": 40 + 5 * 256},
        config_class=supported_models.SDXLRefiner,
        encoder_class=sdxl_clip.SDXLRefinerClipModel,
        encoders={"clip_g": build_clip_config(40)},
        filename_pattern=r"^sd_xl_refiner",
    ),
    "SDXL Revision": _derive_spec(
        _SDXL,
        {"adm_in_channels": 1280 + 6 * 256},
        encoder_class=_build_revision_encoder,
        filename_pattern=r"^sd_xl_base.*revision",  # `core_overrides` adds the suffix
    ),
    "Flux schnell": _derive_spec(
        _FLUX,
        {"guidance_embed": False},
        config_class=supported_models.FluxSchnell,
        filename_pattern=r"^flux1-schnell",
    ),
    # The input channels are the latent, the masked image's latent, and the mask in 8x8 blocks.
    "Flux Fill": _derive_spec(
        _FLUX,
        {"in_channels": 16 + 16 + 64},
        config_class=supported_models.FluxInpaint,
        filename_pattern=r"^flux\.?1-fill",
    ),
    "Flux Canny": _derive_spec(_FLUX, {"in_channels": 16 + 16}, filename_pattern=r"^flux1-(canny|depth)"),
    "Flux2 dev": _derive_spec(
        _FLUX2,
        {"guidance_embed": True},
        tokenizer_class=flux.Flux2Tokenizer,
        encoder_class=_build_mistral_encoder,
        encoders={"mistral3_24b": build_llm_config(24) | {"final_norm": False, "vocab_size": VOCABULARY_SIZE}},
        host_overrides=MISTRAL_TOKENIZER_OVERRIDES,
        filename_pattern=r"^flux2_dev",
    ),
    "Qwen-Image Edit": _QWEN_IMAGE_EDIT,
    "Qwen-Image Edit 2511": _derive_spec(
        _QWEN_IMAGE_EDIT, {"default_ref_method": "index_timestep_zero"}, filename_pattern=r"^qwen_image_edit_2511"
    ),
    "Qwen-Image Layered": _derive_spec(
        _QWEN_IMAGE_EDIT,
        {"use_additional_t_cond": True, "default_ref_method": "negative_index"},
        build_vae=partial(build_vae, latent_channels=16, spatial_ratio=8, temporal_ratio=4, image_channels=4),
        filename_pattern=r"^qwen_image_layered",
    ),
}
