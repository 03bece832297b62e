"""Image families with a synthetic vocabulary, because the real one ships inside the text encoder's checkpoint."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from comfy import supported_models
from comfy.text_encoders import ernie, gpt_oss, hydit, jina_clip_2, llama, lumina2, newbie, pixeldit

from .image_encoders import LLM_CONFIG, TEXT_WIDTH
from .spec import Config, PipelineSpec, build_clip_config, build_t5_config
from .synthetic_tokenizers import (
    GEMMA_TOKEN_IDS,
    MISTRAL_TOKENIZER_OVERRIDES,
    MT5_TOKEN_IDS,
    XLM_ROBERTA_TOKEN_IDS,
    train_harmony_tokenizer,
    train_sentencepiece_model,
)

_LENS_TAPPED_LAYERS = (0, 1, 2, 3)


def _build_gemma_tokenizer_data() -> Config:
    return {"spiece_model": train_sentencepiece_model(**GEMMA_TOKEN_IDS)}


def _build_newbie_tokenizer_data() -> Config:
    return {
        "gemma_spiece_model": train_sentencepiece_model(**GEMMA_TOKEN_IDS),
        "jina_spiece_model": train_sentencepiece_model(**XLM_ROBERTA_TOKEN_IDS),
    }


def _build_lens_encoder(model_options: Config, **options: Any) -> Any:
    config = LLM_CONFIG | {"num_hidden_layers": 4, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
    # The encoder drops the template's prefix by token count, which depends on the vocabulary.
    prefix = gpt_oss._lens_render_chat("{prompt}").partition("{prompt}")[0]
    lens_options = {
        "gpt_oss_config": config,
        "selected_layers": _LENS_TAPPED_LAYERS,
        "txt_offset": len(train_harmony_tokenizer().encode(prefix)),
    }
    encoder = gpt_oss.LensTEModel(model_options=model_options | lens_options, **options)
    # Mixed-precision layers allocate `weight` only when they load a checkpoint.
    weights = {
        f"{name}.weight": torch.zeros(module._orig_shape)
        for name, module in encoder.named_modules()
        if hasattr(module, "_orig_shape")
    }
    encoder.load_state_dict(dict(encoder.named_parameters()) | weights, strict=False)
    return encoder


def _build_pid_conditioning_values() -> Config:
    """Return what `PiDConditioning` adds for a 64-pixel output: the latent to decode and its noise level."""
    latent = torch.randn(1, 16, 2, 2, generator=torch.Generator().manual_seed(0))
    return {"lq_latent": latent, "degrade_sigma": torch.zeros(1)}


_LUMINA2 = {
    "image_model": "lumina2",
    "in_channels": 16,
    "dim": 64,
    "cap_feat_dim": TEXT_WIDTH,
    "n_layers": 2,
    "n_refiner_layers": 1,
    "n_heads": 2,
    "n_kv_heads": 1,
    "multiple_of": 32,
    "ffn_dim_multiplier": 2.0,
    "qk_norm": True,
    "axes_dims": [8, 12, 12],
}
_PIXELDIT = PipelineSpec(
    supported_models.PixelDiTT2I,
    {
        "image_model": "pixeldit_t2i",
        "hidden_size": 64,
        "num_groups": 2,
        "patch_depth": 2,
        "pixel_hidden_size": 4,
        "pixel_attn_hidden_size": 32,
        "pixel_num_groups": 2,
        "pixel_depth": 1,
        "txt_embed_dim": TEXT_WIDTH,
    },
    pixeldit.PixelDiTGemma2Tokenizer,
    pixeldit.PixelDiTGemma2TE,
    {"gemma2_2b": LLM_CONFIG | {"num_hidden_layers": 2, "num_attention_heads": 1}},
    (3, 32, 32),
    tokenizer_data=_build_gemma_tokenizer_data,
    filename_pattern=r"^pixeldit_",
)

SPECS = {
    "Lumina 2": PipelineSpec(
        supported_models.Lumina2,
        _LUMINA2,
        lumina2.LuminaTokenizer,
        lumina2.LuminaModel,
        {"gemma2_2b": LLM_CONFIG},
        (16, 8, 8),
        tokenizer_data=_build_gemma_tokenizer_data,
        filename_pattern=r"^netayume",
    ),
    "NewBie": PipelineSpec(
        supported_models.Lumina2,
        _LUMINA2 | {"clip_text_dim": 16},
        newbie.NewBieTokenizer,
        newbie.NewBieTEModel,
        {},  # neither encoder has a name to look its config up by
        (16, 8, 8),
        tokenizer_data=_build_newbie_tokenizer_data,
        host_overrides={
            "comfy.text_encoders.llama.Gemma3_4B_Config": partial(llama.Gemma3_4B_Config, **LLM_CONFIG),
            "comfy.text_encoders.jina_clip_2.XLMRobertaConfig": partial(
                jina_clip_2.XLMRobertaConfig, **build_clip_config(16)
            ),
        },
        filename_pattern=r"^newbie-image",
    ),
    "PixelDiT": _PIXELDIT,
    "PiD": replace(
        _PIXELDIT,
        config_class=supported_models.PiD,
        denoiser=_PIXELDIT.denoiser | {"image_model": "pid", "lq_hidden_dim": 32, "lq_num_res_blocks": 1},
        latent_shape=(3, 64, 64),
        build_conditioning_values=_build_pid_conditioning_values,
        filename_pattern=r"^pid_flux1",
    ),
    "Lens": PipelineSpec(
        supported_models.Lens,
        {
            "image_model": "lens",
            "num_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 32,
            "axes_dims_rope": (8, 12, 12),
            "enc_hidden_dim": TEXT_WIDTH,
            "selected_layer_index": _LENS_TAPPED_LAYERS,
        },
        gpt_oss.LensTokenizer,
        _build_lens_encoder,
        {},
        (128, 4, 4),
        tokenizer_data=lambda: {"tokenizer_json": train_harmony_tokenizer().to_str().encode()},
        filename_pattern=r"^lens_",
    ),
    "Ernie": PipelineSpec(
        supported_models.ErnieImage,
        {
            "image_model": "ernie",
            "hidden_size": 64,
            "num_attention_heads": 2,
            "num_layers": 2,
            "ffn_hidden_size": 128,
            "text_in_dim": TEXT_WIDTH,
            "rope_axes_dim": (8, 12, 12),
        },
        ernie.ErnieTokenizer,
        ernie.ErnieTEModel,
        {"ministral3_3b": LLM_CONFIG},
        (128, 4, 4),
        host_overrides=MISTRAL_TOKENIZER_OVERRIDES,
        filename_pattern=r"^ernie-image(?!-prompt-enhancer)",
    ),
    # No official template uses HunyuanDiT. It is the only family that reads `conditioning_mt5xl`.
    "HunyuanDiT": PipelineSpec(
        supported_models.HunyuanDiT,
        {
            "image_model": "hydit",
            "hidden_size": 64,
            "depth": 4,
            "num_heads": 2,
            "text_states_dim": TEXT_WIDTH,
            "text_states_dim_t5": TEXT_WIDTH,
        },
        hydit.HyditTokenizer,
        hydit.HyditModel,
        {"hydit_clip": build_clip_config(TEXT_WIDTH), "mt5xl": build_t5_config(TEXT_WIDTH)},
        (4, 8, 8),
        tokenizer_data=lambda: {"mt5xl.spiece_model": train_sentencepiece_model(**MT5_TOKEN_IDS)},
    ),
}
