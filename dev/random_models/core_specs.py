"""The families that every guard is tested on in depth."""

from dataclasses import replace
from functools import partial
from typing import Any

from comfy import sd1_clip, sdxl_clip, supported_models
from comfy.text_encoders import flux, qwen_image, sd3_clip, wan, z_image

from .spec import (
    PipelineSpec,
    build_clip_config,
    build_llm_config,
    build_t5_config,
    build_unet_config,
    train_character_tokenizer,
)


def _build_klein_encoder(**options: Any) -> Any:
    # The real encoder is read after layers 9, 18 and 27.
    return flux.Flux2TEModel(name="qwen3_4b", clip_model=partial(flux.Qwen3_4BModel, layer=[1, 2, 3]), **options)


def _build_qwen_image_encoder(**options: Any) -> Any:
    encoder = qwen_image.QwenImageTEModel(**options)
    # The vision tower ignores the config, and only reference images use it.
    del encoder.qwen25_7b.transformer.visual
    return encoder


SD15 = PipelineSpec(
    supported_models.SD15,
    build_unet_config(32, [1, 2], [1, 1], res_block_count=1, context_dim=32),
    sd1_clip.SD1Tokenizer,
    sd1_clip.SD1ClipModel,
    {"clip_l": build_clip_config(32)},
    (4, 8, 8),
)
_FLUX = {"hidden_size": 64, "num_heads": 2, "depth": 2, "depth_single_blocks": 2}
SPECS = {
    "SD1.5": SD15,
    "SD1.5 v-prediction": replace(SD15, v_prediction=True),
    "SDXL": PipelineSpec(
        supported_models.SDXL,
        build_unet_config(32, [1, 2], [0, 2], res_block_count=1, context_dim=16 + 40)
        | {"use_linear_in_transformer": True, "num_classes": "sequential", "adm_in_channels": 40 + 6 * 256},
        sdxl_clip.SDXLTokenizer,
        sdxl_clip.SDXLClipModel,
        {"clip_l": build_clip_config(16), "clip_g": build_clip_config(40)},
        (4, 8, 8),
        filename_pattern=r"^sd_xl_(base|turbo)",
    ),
    # The host pads SD3's CLIP tokens to 4096 wide and joins T5's to them.
    "SD3": PipelineSpec(
        supported_models.SD3,
        {
            "in_channels": 16,
            "patch_size": 2,
            "depth": 2,
            "input_size": None,
            "adm_in_channels": 16 + 24,
            "num_patches": 32 * 32,
            "pos_embed_max_size": 32,
            "pos_embed_scaling_factor": None,
            "context_embedder_config": {
                "target": "torch.nn.Linear",
                "params": {"in_features": 4096, "out_features": 128},
            },
        },
        sd3_clip.SD3Tokenizer,
        sd3_clip.SD3ClipModel,
        {"clip_l": build_clip_config(16), "clip_g": build_clip_config(24), "t5xxl": build_t5_config(4096)},
        (16, 8, 8),
        filename_pattern=r"^sd3",
    ),
    "Flux": PipelineSpec(
        supported_models.Flux,
        _FLUX
        | {
            "image_model": "flux",
            "in_channels": 16,
            "out_channels": 16,
            "patch_size": 2,
            "context_in_dim": 48,
            "vec_in_dim": 16,
            "axes_dim": [8, 12, 12],
            "theta": 10000,
            "mlp_ratio": 4.0,
            "qkv_bias": True,
            "guidance_embed": True,
            "txt_ids_dims": [],
        },
        flux.FluxTokenizer,
        flux.FluxClipModel,
        {"clip_l": build_clip_config(16), "t5xxl": build_t5_config(48)},
        (16, 8, 8),
        filename_pattern=r"^flux1-",
    ),
    "Flux2": PipelineSpec(
        supported_models.Flux2,
        _FLUX
        | {
            "image_model": "flux2",
            "in_channels": 128,
            "out_channels": 128,
            "patch_size": 1,
            "context_in_dim": 3 * 24,
            "vec_in_dim": None,
            "axes_dim": [8, 8, 8, 8],
            "theta": 2000,
            "mlp_ratio": 3.0,
            "qkv_bias": False,
            "guidance_embed": False,
            "txt_ids_dims": [3],
            "global_modulation": True,
            "mlp_silu_act": True,
            "ops_bias": False,
            "default_ref_method": "index",
            "ref_index_scale": 10.0,
        },
        flux.KleinTokenizer,
        _build_klein_encoder,
        {"qwen3_4b": build_llm_config(24) | {"final_norm": False}},
        (128, 4, 4),
        filename_pattern=r"^flux-2-klein",
    ),
    # Z-Image's time embedding is 256 wide, and its blocks accept that only if they are at least as wide.
    "Z-Image": PipelineSpec(
        supported_models.ZImage,
        {
            "image_model": "lumina2",
            "in_channels": 16,
            "dim": 256,
            "cap_feat_dim": 40,
            "n_layers": 2,
            "n_refiner_layers": 1,
            "n_heads": 2,
            "n_kv_heads": 2,
            "qk_norm": True,
            "axes_dims": [32, 48, 48],
            "axes_lens": [1536, 512, 512],
            "rope_theta": 256.0,
            "ffn_dim_multiplier": 1.0,
            "z_image_modulation": True,
            "time_scale": 1000.0,
            "pad_tokens_multiple": 32,
        },
        z_image.ZImageTokenizer,
        z_image.ZImageTEModel,
        {"qwen3_4b": build_llm_config(40)},
        (16, 8, 8),
        filename_pattern=r"^z_image",
    ),
    "Qwen-Image": PipelineSpec(
        supported_models.QwenImage,
        {
            "image_model": "qwen_image",
            "num_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 32,
            "axes_dims_rope": (8, 12, 12),
            "joint_attention_dim": 24,
        },
        qwen_image.QwenImageTokenizer,
        _build_qwen_image_encoder,
        {"qwen25_7b": build_llm_config(24)},
        (16, 1, 8, 8),
        filename_pattern=r"^qwen_image",
    ),
    "Wan": PipelineSpec(
        supported_models.WAN21_T2V,
        {
            "image_model": "wan2.1",
            "model_type": "t2v",
            "dim": 64,
            "ffn_dim": 128,
            "num_heads": 2,
            "num_layers": 2,
            "text_dim": 64,
        },
        wan.WanT5Tokenizer,
        wan.WanT5Model,
        {"umt5xxl": build_t5_config(64) | {"vocab_size": 128}},
        (16, 2, 8, 8),
        tokenizer_data=train_character_tokenizer,
        filename_pattern=r"^wan2\.[12]_t2v",
    ),
}
