"""Image families whose denoiser derives from Flux's double-stream and single-stream blocks."""

from typing import Any

import torch
from comfy import supported_models
from comfy.text_encoders import hidream, longcat_image, ovis, pixart_t5

from .image_encoders import LLM_CONFIG, TEXT_WIDTH
from .spec import PipelineSpec, build_clip_config, build_t5_config
from .vision_towers import QWEN25_VL_OVERRIDES


def _sharpen_attention(denoiser: Any) -> None:
    """Ovis attends to about 250 padding tokens, which take nearly all of an untrained model's attention."""
    for name, parameter in denoiser.named_parameters():
        if "query_norm" in name:
            parameter.mul_(4)


_BLOCKS = {
    "context_in_dim": TEXT_WIDTH,
    "vec_in_dim": None,
    "hidden_size": 64,
    "num_heads": 2,
    "depth": 2,
    "depth_single_blocks": 2,
    "axes_dim": [8, 12, 12],
    "theta": 10000,
    "mlp_ratio": 2.0,
    "qkv_bias": True,
}
_CHROMA = _BLOCKS | {"txt_ids_dims": [], "in_dim": 64, "out_dim": 64, "hidden_dim": 32, "n_layers": 1}
_FLUX = _BLOCKS | {
    "image_model": "flux",
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "guidance_embed": False,
    "txt_ids_dims": [1, 2],
}

SPECS = {
    # HiDream-E1 has the same architecture.
    "HiDream-I1": PipelineSpec(
        supported_models.HiDream,
        {
            "image_model": "hidream",
            "in_channels": 16,
            "out_channels": 16,
            "patch_size": 2,
            "num_layers": 2,
            "num_single_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 32,
            "axes_dims_rope": [16, 8, 8],
            "caption_channels": [TEXT_WIDTH, TEXT_WIDTH],
            "llama_layers": [0, 1, 2, 2],
            "text_emb_dim": 16 + 24,
        },
        hidream.HiDreamTokenizer,
        hidream.HiDreamTEModel,
        {
            "clip_l": build_clip_config(16),
            "clip_g": build_clip_config(24),
            "t5xxl": build_t5_config(TEXT_WIDTH),
            "llama": LLM_CONFIG,
        },
        (16, 8, 8),
        filename_pattern=r"^hidream_[ie]1",
    ),
    "Chroma": PipelineSpec(
        supported_models.Chroma,
        _CHROMA | {"image_model": "chroma", "in_channels": 64, "out_channels": 64, "patch_size": 2},
        pixart_t5.PixArtTokenizer,
        pixart_t5.PixArtT5XXL,
        {"t5xxl": build_t5_config(TEXT_WIDTH)},
        (16, 8, 8),
        filename_pattern=r"^chroma1-hd",
    ),
    "Chroma Radiance": PipelineSpec(
        supported_models.ChromaRadiance,
        _CHROMA
        | {
            "image_model": "chroma_radiance",
            "in_channels": 3,
            "out_channels": 3,
            "patch_size": 16,
            "nerf_hidden_size": 8,
            "nerf_mlp_ratio": 2,
            "nerf_depth": 1,
            "nerf_max_freqs": 2,
            "nerf_tile_size": 512,
            "nerf_final_head_type": "conv",
            "nerf_embedder_dtype": torch.float32,
            "use_x0": True,
            "use_sequential_txt_ids": False,
        },
        pixart_t5.PixArtTokenizer,
        pixart_t5.PixArtT5XXL,
        {"t5xxl": build_t5_config(TEXT_WIDTH)},
        (3, 32, 32),
        filename_pattern=r"^chroma-radiance",
    ),
    "LongCat": PipelineSpec(
        supported_models.LongCatImage,
        _FLUX,
        longcat_image.LongCatImageTokenizer,
        longcat_image.LongCatImageTEModel,
        {"qwen25_7b": LLM_CONFIG},
        (16, 8, 8),
        host_overrides=QWEN25_VL_OVERRIDES,
        filename_pattern=r"^longcat_image",
    ),
    # The host detects Ovis as Flux Schnell, since it has no guidance embedding.
    "Ovis": PipelineSpec(
        supported_models.FluxSchnell,
        _FLUX | {"yak_mlp": True, "txt_norm": True},
        ovis.OvisTokenizer,
        ovis.OvisTEModel,
        {"qwen3_2b": LLM_CONFIG},
        (16, 8, 8),
        initialize_buffers=_sharpen_attention,
        filename_pattern=r"^ovis_image",
    ),
}
