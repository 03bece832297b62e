"""LTX-Video, and LTX-2 and LTX-2.3, which generate video and audio jointly."""

from dataclasses import replace
from functools import partial
from typing import Any

from comfy import supported_models
from comfy.ldm.lightricks.vae import causal_video_autoencoder
from comfy.sd import VAE
from comfy.text_encoders import llama, lt

from .spec import PipelineSpec, build_llm_config, build_t5_config
from .synthetic_tokenizers import GEMMA_TOKEN_IDS, VOCABULARY_SIZE, train_sentencepiece_model
from .vae import build_vae

_GEMMA_WIDTH = 32
_GEMMA_LAYER_COUNT = 2
_VIDEO_WIDTH = 64
_AUDIO_WIDTH = 32
# The projector pools the patches to 16 x 16 tokens.
_GEMMA_VISION_CONFIG = llama.GEMMA3_VISION_CONFIG | {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "image_size": 64,
    "patch_size": 4,
}


def initialize_latent_statistics(statistics: Any) -> None:
    """Make the normalization of an LTX VAE's `per_channel_statistics` the identity."""
    statistics.get_buffer("std-of-means").fill_(1)
    statistics.get_buffer("mean-of-means").zero_()


def _build_video_vae() -> VAE:
    vae = build_vae(128, spatial_ratio=32, temporal_ratio=8)
    # `LTXVLatentUpsampler` denormalizes its input with these.
    statistics = vae.first_stage_model.per_channel_statistics = causal_video_autoencoder.processor()
    initialize_latent_statistics(statistics)
    return vae


def _amplify_text_attention(denoiser: Any) -> None:
    """The connectors pad a prompt to 1024 tokens with registers, which would receive nearly all of the attention."""
    for connector in (denoiser.video_embeddings_connector, denoiser.audio_embeddings_connector):
        connector.learnable_registers.data.zero_()
    for block in denoiser.transformer_blocks:
        for attention in (block.attn2, block.audio_attn2):
            attention.q_norm.weight.data.mul_(4)


def _build_gemma_encoder(projection_type: str, **options: Any) -> Any:
    # The host hard-codes the projection's dimensions (2.9 GB in float32), and builds none for an unknown type.
    encoder = lt.LTXAVTEModel(dtype_llama=options["dtype"], text_projection_type=None, **options)
    operations = encoder.gemma3_12b.operations
    input_width = _GEMMA_WIDTH * (_GEMMA_LAYER_COUNT + 1)
    tensor_options = {"dtype": options["dtype"], "device": options["device"]}
    if projection_type == "single_linear":
        projection = operations.Linear(input_width, _GEMMA_WIDTH, bias=False, **tensor_options)
    else:
        projection = lt.DualLinearProjection(
            input_width, _VIDEO_WIDTH, _AUDIO_WIDTH, operations=operations, **tensor_options
        )
    encoder.text_projection_type = projection_type
    encoder.text_embedding_projection = projection
    return encoder


_DENOISER = {
    "num_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": _VIDEO_WIDTH // 2,
    "cross_attention_dim": _VIDEO_WIDTH,
    "caption_channels": _GEMMA_WIDTH,
    "causal_temporal_positioning": True,
}
_LTX2 = PipelineSpec(
    supported_models.LTXAV,
    _DENOISER
    | {
        "image_model": "ltxav",
        "audio_num_attention_heads": 2,
        "audio_attention_head_dim": _AUDIO_WIDTH // 2,
        "audio_cross_attention_dim": _AUDIO_WIDTH,
        "connector_num_layers": 1,
        "connector_num_attention_heads": 1,
        "connector_attention_head_dim": _GEMMA_WIDTH,
        "rope_type": "split",
        "use_middle_indices_grid": True,
    },
    lt.LTXAVGemmaTokenizer,
    partial(_build_gemma_encoder, "single_linear"),
    # The host gives this encoder no model name.
    {
        "": build_llm_config(_GEMMA_WIDTH)
        | {"num_hidden_layers": _GEMMA_LAYER_COUNT, "num_attention_heads": 1, "vocab_size": VOCABULARY_SIZE}
    },
    (128, 2, 2, 2),
    tokenizer_data=lambda: {"spiece_model": train_sentencepiece_model(**GEMMA_TOKEN_IDS)},
    host_overrides={"comfy.text_encoders.llama.Gemma3_12B_Config.vision_config": _GEMMA_VISION_CONFIG},
    audio_latent_shape=(8, 4, 16),
    initialize_buffers=_amplify_text_attention,
    build_vae=_build_video_vae,
    filename_pattern=r"ltx-2-",
)
SPECS = {
    "LTX-Video": PipelineSpec(
        supported_models.LTXV,
        _DENOISER | {"image_model": "ltxv"},
        lt.LTXVT5Tokenizer,
        lt.ltxv_te(),
        {"t5xxl": build_t5_config(_DENOISER["caption_channels"])},
        (128, 2, 2, 2),
        filename_pattern=r"ltx-video",
    ),
    "LTX-2": _LTX2,
    "LTX-2.3": replace(
        _LTX2,
        denoiser=_LTX2.denoiser
        | {
            "caption_proj_before_connector": True,
            "caption_projection_first_linear": False,
            "cross_attention_adaln": True,
            "apply_gated_attention": True,
            "connector_apply_gated_attention": True,
            "connector_attention_head_dim": _VIDEO_WIDTH,
            "audio_connector_attention_head_dim": _AUDIO_WIDTH,
        },
        encoder_class=partial(_build_gemma_encoder, "dual_linear"),
        filename_pattern=r"ltx-2\.3",
    ),
}
