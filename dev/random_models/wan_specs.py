"""The variants of Wan. They share the tokenizer and the text encoder of the core "Wan" spec."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from comfy import clip_vision, supported_models
from comfy.ldm.wan.model import AudioProjModel

from . import core_specs
from .spec import Config, PipelineSpec

_BASE_SPEC = core_specs.SPECS["Wan"]
_LATENT_SHAPE = (1, *_BASE_SPEC.latent_shape)
_LATENT_SHAPE_5B = (1, 48, *_LATENT_SHAPE[2:])
_FRAME_SHAPE = (1, 16, 1, *_LATENT_SHAPE[3:])
AUDIO_FEATURE_WIDTH = 16  # the output width of the small audio encoders
_VACE = {"vace_layers": 1, "vace_in_dim": 96}


def _generate_noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _build_concat_values(shape: tuple[int, ...] = _LATENT_SHAPE, latent_count: int = 1) -> Config:
    """Return `latent_count` concatenated latents of `shape`, and a mask that marks the first frame as given."""
    mask = torch.ones(1, 1, *shape[2:])
    mask[:, :, 0] = 0
    return {"concat_latent_image": _generate_noise(1, latent_count * shape[1], *shape[2:]), "concat_mask": mask}


def _build_image_values(latent_count: int = 1) -> Config:
    """Return the concatenated latents, and CLIP vision tokens that the host prepends to the text."""
    output = clip_vision.Output()
    output.penultimate_hidden_states = _generate_noise(1, 4, 1280)
    return _build_concat_values(latent_count=latent_count) | {"clip_vision_output": output}


def _build_camera_values(build_other_values: Callable[[], Config]) -> Config:
    frame_count, height, width = _LATENT_SHAPE[2:]
    return build_other_values() | {"camera_conditions": _generate_noise(1, 24, frame_count, 8 * height, 8 * width)}


def _build_vace_values() -> Config:
    video_shape = _LATENT_SHAPE[2:]
    return {
        "vace_frames": [_generate_noise(1, 32, *video_shape)],
        "vace_mask": [torch.ones(1, 64, *video_shape)],
        "vace_strength": [1.0],
    }


def _build_audio_values(*audio_shape: int) -> Config:
    return {"audio_embed": _generate_noise(*audio_shape), "reference_latents": [_generate_noise(*_FRAME_SHAPE)]}


def _build_humo_audio_projection(**options: Any) -> Any:
    return AudioProjModel(**options | {"channels": AUDIO_FEATURE_WIDTH, "intermediate_dim": 16})


def _build_spec(
    config_class: Any, filename_pattern: str, build_values: Callable[[], Config] = dict, **denoiser: Any
) -> PipelineSpec:
    """`denoiser` holds the options that `config_class.unet_config`, the host's detection criteria, does not."""
    config = _BASE_SPEC.denoiser | config_class.unet_config | denoiser
    return replace(
        _BASE_SPEC,
        config_class=config_class,
        denoiser=config,
        latent_shape=(config.get("out_dim", 16), *_LATENT_SHAPE[2:]),
        build_conditioning_values=build_values,
        filename_pattern=filename_pattern,
    )


SPECS = {
    "Wan 2.1 I2V": _build_spec(
        supported_models.WAN21_I2V, r"wan2[._]1[-_](i2v|fun_inp)|wanmove|chrono_edit", _build_image_values
    ),
    "Wan 2.1 FLF2V": _build_spec(
        supported_models.WAN21_I2V,
        r"wan2\.1_flf2v",
        _build_image_values,
        flf_pos_embed_token_number=514,
    ),
    "Wan 2.1 Fun Control": _build_spec(
        supported_models.WAN21_FunControl2V, r"wan2\.1_fun_control", partial(_build_image_values, latent_count=2)
    ),
    "Wan 2.1 Fun Camera": _build_spec(
        supported_models.WAN21_Camera, r"wan2\.1_fun_camera", partial(_build_camera_values, _build_image_values)
    ),
    "Wan 2.1 VACE": _build_spec(supported_models.WAN21_Vace, r"wan2\.1_vace", _build_vace_values, **_VACE),
    "Wan 2.1 ID-V2V": _build_spec(
        supported_models.WAN21_Vace, r"idv2v", lambda: _build_vace_values() | _build_concat_values(), in_dim=36, **_VACE
    ),
    "Wan 2.1 HuMo": replace(
        _build_spec(
            supported_models.WAN21_HuMo,
            r"^humo_",
            partial(_build_audio_values, 1, 2, 8, 5, AUDIO_FEATURE_WIDTH),
            in_dim=36,
        ),
        host_overrides={"comfy.ldm.wan.model.AudioProjModel": _build_humo_audio_projection},
    ),
    "Wan 2.1 SCAIL-2": _build_spec(
        supported_models.WAN21_SCAIL2,
        r"scail_2",
        lambda: {"reference_latents": [_generate_noise(*_FRAME_SHAPE)]},
        in_dim=20,
    ),
    "Wan 2.1 Causal": _build_spec(supported_models.WAN21_CausalAR_T2V, r"causal_forcing"),
    # The host detects Wan 2.2's 14B models as WAN21_T2V, with more input channels.
    "Wan 2.2 I2V": _build_spec(
        supported_models.WAN21_T2V, r"wan2\.2_(i2v|fun_inpaint)_(high|low)", _build_concat_values, in_dim=36
    ),
    "Wan 2.2 Fun Control": _build_spec(
        supported_models.WAN21_T2V,
        r"wan2\.2_fun_control_(high|low)",
        partial(_build_concat_values, latent_count=2),
        in_dim=52,
        in_dim_ref_conv=16,
    ),
    "Wan 2.2 Fun Camera": _build_spec(
        supported_models.WAN22_Camera, r"wan2\.2_fun_camera", partial(_build_camera_values, _build_concat_values)
    ),
    "Wan 2.2 Bernini": _build_spec(
        supported_models.WAN21_T2V, r"bernini", lambda: {"context_latents": [_generate_noise(*_LATENT_SHAPE)]}
    ),
    "Wan 2.2 S2V": _build_spec(
        supported_models.WAN22_S2V,
        r"wan2\.2_s2v",
        partial(_build_audio_values, 1, 25, AUDIO_FEATURE_WIDTH, 8),
        audio_dim=AUDIO_FEATURE_WIDTH,
        audio_inject_layers=[0],
    ),
    # The host adds one face adapter for every five layers.
    "Wan 2.2 Animate": _build_spec(
        supported_models.WAN22_Animate, r"wan2[._]2[-_]animate", _build_image_values, in_dim=36, num_layers=5
    ),
    "Wan 2.2 Dancer": _build_spec(
        supported_models.WAN22_WanDancer,
        r"wan2\.2_dancer",
        lambda: _build_image_values() | {"audio_embed": _generate_noise(1, 5, 35)},
        audio_inject_layers=[0],
    ),
    "Wan 2.2 5B": _build_spec(supported_models.WAN22_T2V, r"wan2\.2_ti2v", in_dim=48),
    "Wan 2.2 5B Fun Inpaint": _build_spec(
        supported_models.WAN22_T2V,
        r"wan2\.2_fun_inpaint_5b",
        partial(_build_concat_values, _LATENT_SHAPE_5B),
        in_dim=100,
    ),
    "Wan 2.2 5B Fun Control": _build_spec(
        supported_models.WAN22_T2V,
        r"wan2\.2_fun_control_5b",
        partial(_build_concat_values, _LATENT_SHAPE_5B, latent_count=2),
        in_dim=148,
        in_dim_ref_conv=48,
    ),
}
