"""The audio VAEs, audio encoders and audio model patch that official video templates load."""

import math
from typing import Any
from unittest import mock

import comfy.ops
import torch
from comfy.audio_encoders.audio_encoders import AudioEncoderModel
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.ldm.minimax.audio_vae import MiniMaxH3AudioVAE
from comfy.ldm.wan import model_multitalk
from comfy.sd import VAE

from .auxiliary import AuxiliaryModel
from .builder import build_random_patcher, randomize_weights
from .ltx_specs import initialize_latent_statistics
from .spec import Config, PipelineSpec
from .vae import wrap_autoencoder
from .wan_specs import AUDIO_FEATURE_WIDTH

_LTX_AUTOENCODER_CONFIG = {
    "in_channels": 2,
    "out_ch": 2,
    "z_channels": 8,
    "resolution": 256,
    "ch": 8,
    "ch_mult": [1, 1, 1],
    "num_res_blocks": 1,
    "attn_resolutions": [],
    "mid_block_add_attention": False,
    "norm_type": "pixel",
    "causality_axis": "height",
}
_LTX_VOCODER_CONFIG = {"upsample_initial_channel": 64, "resblock_kernel_sizes": [3]}
# The Wan models read one feature vector from each layer, so the layer counts are the real ones.
_WAV2VEC2_CONFIG = {"model_type": "wav2vec2", "embed_dim": AUDIO_FEATURE_WIDTH, "num_heads": 1}
_WHISPER_CONFIG = {"model_type": "whisper3", "n_audio_state": AUDIO_FEATURE_WIDTH, "n_audio_head": 1}


def _wrap_audio_autoencoder(network: torch.nn.Module, **attributes: Any) -> Any:
    randomize_weights(network, seed=4)
    return wrap_autoencoder(
        network,
        output_channels=2,
        pad_channel_value="replicate",
        process_input=torch.nn.Identity(),
        process_output=torch.nn.Identity(),
        memory_used_encode=lambda shape, dtype: math.prod(shape) * dtype.itemsize,
        **attributes,
    )


def _build_ltx_audio_vae(_spec: PipelineSpec) -> VAE:
    config = {"audio_vae": {"model": {"params": {"ddconfig": _LTX_AUTOENCODER_CONFIG}}}, "vocoder": _LTX_VOCODER_CONFIG}
    network = AudioVAE({"config": config})
    initialize_latent_statistics(network.autoencoder.per_channel_statistics)
    return _wrap_audio_autoencoder(network, latent_channels=8, upscale_ratio=4096, downscale_ratio=4096)


def _build_minimax_audio_vae(_spec: PipelineSpec) -> VAE:
    network = MiniMaxH3AudioVAE(encoder_dim=2, latent_dim=256, decoder_dim=128)
    network.latents_std.fill_(1)
    network.latents_mean.zero_()
    network.pre_block.attn.zero_k_bias.zero_()
    ratios = {"upscale_ratio": network.hop_length, "downscale_ratio": network.hop_length}
    return _wrap_audio_autoencoder(network, latent_channels=32, audio_sample_rate=network.sample_rate, **ratios)


def _build_audio_encoder(config: Config) -> Any:
    encoder = AudioEncoderModel(dict(config))
    randomize_weights(encoder.model, seed=4)
    return encoder


def _build_infinitetalk_patch(spec: PipelineSpec) -> Any:
    attention_class = model_multitalk.SingleStreamMultiAttention

    def build_attention(*widths: int, **options: Any) -> Any:
        return attention_class(*widths, **options | {"num_heads": spec.denoiser["num_heads"]})

    operations = comfy.ops.manual_cast
    patch = torch.nn.Module()
    patch.audio_proj = model_multitalk.MultiTalkAudioProjModel(
        seq_len_vf=8, channels=AUDIO_FEATURE_WIDTH, intermediate_dim=16, out_dim=16, operations=operations
    )
    # The host hard-codes 40 attention heads.
    with mock.patch.object(model_multitalk, "SingleStreamMultiAttention", build_attention):
        patch.blocks = torch.nn.ModuleList(
            model_multitalk.WanMultiTalkAttentionBlock(spec.denoiser["dim"], 16, operations=operations)
            for _ in range(spec.denoiser["num_layers"])
        )
    return build_random_patcher(patch)


MODELS = [
    AuxiliaryModel("LTXVAudioVAELoader", r"ltx-2", _build_ltx_audio_vae),
    AuxiliaryModel("VAELoader", r"minimax_h3_audio_vae", _build_minimax_audio_vae),
    AuxiliaryModel("AudioEncoderLoader", r"wav2vec2.large", lambda _spec: _build_audio_encoder(_WAV2VEC2_CONFIG)),
    AuxiliaryModel(
        "AudioEncoderLoader",
        r"wav2vec2.*base",
        lambda _spec: _build_audio_encoder(_WAV2VEC2_CONFIG | {"num_layers": 12}),
    ),
    AuxiliaryModel("AudioEncoderLoader", r"whisper_large", lambda _spec: _build_audio_encoder(_WHISPER_CONFIG)),
    AuxiliaryModel("ModelPatchLoader", r"infinitetalk", _build_infinitetalk_patch),
]
