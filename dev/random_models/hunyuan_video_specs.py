"""HunyuanVideo and HunyuanVideo 1.5."""

from dataclasses import replace
from typing import Any

from comfy import supported_models
from comfy.ldm.hunyuan_video.model import ByT5Mapper
from comfy.text_encoders import hunyuan_image, hunyuan_video

from .spec import PipelineSpec, build_clip_config, build_llm_config, build_t5_config
from .vision_towers import QWEN25_VL_OVERRIDES

_BYT5_WIDTH = 16
# Both language models are read at the third layer from the end.
_LLM_CONFIG = build_llm_config(24) | {"num_hidden_layers": 4}
_DENOISER = {
    "image_model": "hunyuan_video",
    "context_in_dim": 24,
    "hidden_size": 64,
    "num_heads": 2,
    "axes_dim": [8, 12, 12],
    "depth": 2,
    "mlp_ratio": 4.0,
    "theta": 256,
    "qkv_bias": True,
    "meanflow": False,
}


def _build_byt5_mapper(**options: Any) -> Any:
    return ByT5Mapper(**options | {"in_dim": _BYT5_WIDTH, "hidden_dim": 32, "out_dim": 32})


_HUNYUAN_VIDEO_15 = PipelineSpec(
    supported_models.HunyuanVideo15,
    _DENOISER
    | {
        "in_channels": 65,
        "out_channels": 32,
        "patch_size": [1, 1, 1],
        "depth_single_blocks": 0,
        "vec_in_dim": None,
        "guidance_embed": False,
        "byt5": True,
        "use_cond_type_embedding": True,
        "vision_in_dim": 1152,
        "meanflow_sum": True,
    },
    hunyuan_video.HunyuanVideo15Tokenizer,
    hunyuan_image.HunyuanImageTEModel,
    # The host gives ByT5 no model name. It encodes the quoted parts of a prompt, as `conditioning_byt5small`.
    {"qwen25_7b": _LLM_CONFIG, "": build_t5_config(_BYT5_WIDTH)},
    (32, 2, 4, 4),
    host_overrides=QWEN25_VL_OVERRIDES | {"comfy.ldm.hunyuan_video.model.ByT5Mapper": _build_byt5_mapper},
    filename_pattern=r"hunyuanvideo1\.5_\d+p_[it]2v|capybara",
)
SPECS = {
    "HunyuanVideo": PipelineSpec(
        supported_models.HunyuanVideo,
        _DENOISER
        | {
            "in_channels": 16,
            "out_channels": 16,
            "patch_size": [1, 2, 2],
            "depth_single_blocks": 1,
            "vec_in_dim": 16,
            "guidance_embed": True,
            "byt5": False,
            "use_cond_type_embedding": False,
            "vision_in_dim": None,
            "meanflow_sum": False,
        },
        hunyuan_video.HunyuanVideoTokenizer,
        hunyuan_video.HunyuanVideoClipModel,
        {"clip_l": build_clip_config(16), "llama": _LLM_CONFIG},
        (16, 2, 8, 8),
        filename_pattern=r"hunyuan_video_t2v",
    ),
    "HunyuanVideo 1.5": _HUNYUAN_VIDEO_15,
    "HunyuanVideo 1.5 SR": replace(
        _HUNYUAN_VIDEO_15,
        config_class=supported_models.HunyuanVideo15_SR_Distilled,
        denoiser=_HUNYUAN_VIDEO_15.denoiser | {"in_channels": 98, "meanflow": True},
        filename_pattern=r"hunyuanvideo1\.5_\d+p_sr",
    ),
}
