"""The auxiliary models in official templates of the other video families."""

from typing import Any
from unittest import mock

import comfy.ops
import torch
import torchvision.models.optical_flow
from comfy import supported_models
from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler
from comfy.ldm.moge import model as moge
from comfy.text_encoders import sam3_clip

from . import video_audio_models
from .auxiliary import AuxiliaryModel
from .builder import build_random_patcher, load_pipeline, randomize_weights
from .core_auxiliary import build_clip_vision
from .spec import Config, PipelineSpec, build_clip_config
from .vae import build_matching_vae

# The host scales every frame to 1008 x 1008 pixels, which is 12 x 12 of these patches. `embed_dim` is also the text's.
_SAM3 = PipelineSpec(
    supported_models.SAM31,
    {"image_model": "SAM31", "patch_size": 84, "window_size": 4, "embed_dim": 64, "depth": 1, "d_model": 64},
    sam3_clip.SAM3TokenizerWrapper,
    sam3_clip.SAM3ClipModelWrapper,
    {},
    (),
    host_overrides={
        "comfy.text_encoders.sam3_clip.SAM3_CLIP_CONFIG": sam3_clip.SAM3_CLIP_CONFIG | build_clip_config(64)
    },
)
_MOGE_WIDTH = 8
_MOGE_LEVEL_COUNT = 5


def _build_ltx_upscaler(_spec: PipelineSpec) -> Any:
    return build_random_patcher(LatentUpsampler(comfy.ops.manual_cast, mid_channels=32, num_blocks_per_stage=1))


def _build_svd_checkpoint(spec: PipelineSpec) -> tuple[Any, Any, Any]:
    model = load_pipeline(spec).model
    clip_vision = build_clip_vision(32, 4, projection_dim=spec.denoiser["context_dim"])
    return model, clip_vision, build_matching_vae(model.model.latent_format)


def _build_sam3(_spec: None) -> tuple[Any, Any]:
    pipeline = load_pipeline(_SAM3)
    return pipeline.model, pipeline.clip


def _build_moge_stack_config(input_widths: list[int], output_width: int | None) -> Config:
    return {
        "dim_in": input_widths,
        "dim_res_blocks": [_MOGE_WIDTH] * _MOGE_LEVEL_COUNT,
        "dim_out": [None] * (_MOGE_LEVEL_COUNT - 1) + [output_width],
        "resamplers": ["bilinear"] * (_MOGE_LEVEL_COUNT - 1),
        "num_res_blocks": [1] * _MOGE_LEVEL_COUNT,
    }


def _build_moge(_spec: PipelineSpec) -> Any:
    backbone = build_clip_config(_MOGE_WIDTH) | {"layer_norm_eps": 1e-6, "use_swiglu_ffn": False}
    head_input_widths = [_MOGE_WIDTH] * _MOGE_LEVEL_COUNT
    network = moge.MoGeModelV2(
        encoder={"backbone": backbone, "intermediate_layers": [2], "dim_out": _MOGE_WIDTH},
        # Each level of the neck takes two channels of image coordinates.
        neck=_build_moge_stack_config([_MOGE_WIDTH + 2] + [2] * (_MOGE_LEVEL_COUNT - 1), None),
        points_head=_build_moge_stack_config(head_input_widths, 3),
        normal_head=_build_moge_stack_config(head_input_widths, 3),
        mask_head=_build_moge_stack_config(head_input_widths, 1),
        scale_head={"dims": [_MOGE_WIDTH, 1]},
    )
    network.num_tokens_range = (16, 16)
    randomize_weights(network, seed=4)
    with mock.patch.object(moge, "build_from_state_dict", return_value=network):
        model = moge.MoGeModel({})
    model.dtype = torch.float32  # PyTorch has no antialiased float16 interpolation on the CPU
    return model


def _build_optical_flow(_spec: PipelineSpec) -> Any:
    return build_random_patcher(torchvision.models.optical_flow.raft_small())


MODELS = [
    *video_audio_models.MODELS,
    AuxiliaryModel("LatentUpscaleModelLoader", r"ltx-2.*spatial-upscaler", _build_ltx_upscaler),
    AuxiliaryModel("ImageOnlyCheckpointLoader", r"^svd", _build_svd_checkpoint),
    AuxiliaryModel("CheckpointLoaderSimple", r"^sam3", _build_sam3),
    AuxiliaryModel("LoadMoGeModel", r"moge_2", _build_moge),
    AuxiliaryModel("OpticalFlowLoader", r"^raft", _build_optical_flow),
]
