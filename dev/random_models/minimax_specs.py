"""MiniMax H3, which generates video and audio jointly."""

from typing import Any

import torch
from comfy import supported_models
from comfy.sd import VAE
from comfy.text_encoders import minimax

from .spec import PipelineSpec, build_llm_config
from .vae import build_vae

_VISION_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "depth": 1,
    "deepstack_visual_indexes": [0],
}


def _initialize_rope_frequencies(denoiser: Any) -> None:
    frequencies = denoiser.rope.inv_freq
    frequencies.copy_(torch.logspace(0, -3, len(frequencies)))


def _build_video_vae() -> VAE:
    # 17k + 5 video frames correspond to 5k + 2 latent frames.
    return build_vae(
        24,
        spatial_ratio=16,
        temporal_ratio=4,
        count_latent_frames=lambda count: max(1, 5 * ((count - 5) // 17) + 2),
        count_video_frames=lambda count: max(1, 17 * ((count - 2) // 5) + 5),
    )


SPECS = {
    # The host skips the token refiner if `text_dim` equals `hidden_size`.
    "MiniMax H3": PipelineSpec(
        supported_models.MiniMaxH3,
        {
            "image_model": "minimax_h3",
            "hidden_size": 64,
            "num_layers": 2,
            "token_refiner_num_layers": 1,
            "num_attention_heads": 2,
            "attention_head_dim": 32,
            "ffn_hidden_size": 128,
            "text_dim": 24,
            "time_embed_hidden_size": 64,
            "time_embed_dim": 32,
            "rope_inv_freq_len": 4,
        },
        minimax.MiniMaxH3Tokenizer,
        minimax.MiniMaxH3TEModel,
        {"qwen3vl_32b": build_llm_config(24)},
        (24, 2, 4, 4),
        host_overrides={"comfy.text_encoders.qwen3vl.QWEN3VL_VISION": {"qwen3vl_32b": _VISION_CONFIG}},
        audio_latent_shape=(32, 2, 8),
        max_batch_size=1,
        initialize_buffers=_initialize_rope_frequencies,
        build_vae=_build_video_vae,
        filename_pattern=r"minimax_h3|fasth3",
    ),
}
