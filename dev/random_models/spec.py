"""The description of a small random pipeline, and the configurations that several families share."""

import io
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sentencepiece
import torch
from comfy.model_patcher import ModelPatcher
from comfy.nested_tensor import NestedTensor
from comfy.sd import CLIP, VAE

Config = dict[str, Any]


@dataclass(frozen=True)
class Pipeline:
    """Pipelines are cached and shared: clone `model` and `clip` before patching them, as a node would."""

    model: ModelPatcher
    clip: CLIP  # None for a denoiser that takes no prompt
    latent_shape: tuple[int, ...]  # without the batch dimension
    audio_latent_shape: tuple[int, ...] | None = None
    max_batch_size: int | None = None
    # Returns the values that the denoiser requires beside the text, for `node_helpers.conditioning_set_values`.
    build_conditioning_values: Callable[[], Config] = dict

    def build_empty_latent(self, batch_size: int = 1) -> Config:
        """Return a LATENT value. Its samples are a (video, audio) `NestedTensor` if `audio_latent_shape` is set."""
        samples = torch.zeros(batch_size, *self.latent_shape)
        if self.audio_latent_shape is None:
            return {"samples": samples}
        return {"samples": NestedTensor((samples, torch.zeros(batch_size, *self.audio_latent_shape)))}


@dataclass(frozen=True)
class PipelineSpec:
    config_class: Any
    denoiser: Config
    tokenizer_class: Any
    encoder_class: Any
    encoders: dict[str, Config]
    latent_shape: tuple[int, ...]
    v_prediction: bool = False
    tokenizer_data: Callable[[], Config] = dict
    dtype: torch.dtype | None = None
    seed: int = 0
    # For sizes that the host hard-codes: dotted attribute name to the value that it has during construction only.
    host_overrides: Config = field(default_factory=dict)
    audio_latent_shape: tuple[int, ...] | None = None  # for a denoiser that generates video and audio jointly
    max_batch_size: int | None = None  # the host's limit on the latent's batch size, if it has one
    build_conditioning_values: Callable[[], Config] = dict
    initialize_buffers: Callable[[Any], None] | None = None  # fills the denoiser's buffers that a checkpoint would
    build_vae: Callable[[], VAE] | None = None  # for a VAE whose shape does not follow from the latent format
    filename_pattern: str = ""  # regex, searched case-insensitively in the denoiser file names of official templates


def build_clip_config(width: int) -> Config:
    return {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 3, "num_attention_heads": 2}


def build_t5_config(width: int) -> Config:
    return {"d_model": width, "d_ff": 64, "d_kv": 8, "num_heads": 2, "num_layers": 2}


def build_llm_config(width: int) -> Config:
    # The host fixes a head at 128 wide, whatever the model's width.
    return build_clip_config(width) | {"num_key_value_heads": 1}


def build_unet_config(
    width: int, channel_multipliers: list[int], depths: list[int], res_block_count: int, context_dim: int
) -> Config:
    """`depths` has the transformer block count of every level. `res_block_count` is per level too."""
    return {
        "image_size": 32,
        "in_channels": 4,
        "out_channels": 4,
        "model_channels": width,
        "channel_mult": channel_multipliers,
        "num_res_blocks": [res_block_count] * len(channel_multipliers),
        "transformer_depth": [depth for depth in depths for _ in range(res_block_count)],
        "transformer_depth_middle": max(depths),
        "transformer_depth_output": [depth for depth in depths for _ in range(res_block_count + 1)],
        "context_dim": context_dim,
        "use_spatial_transformer": True,
        "legacy": False,
    }


def train_character_tokenizer() -> Config:
    """Return a replacement for the sentencepiece model in Wan's checkpoint, with one token per ASCII character."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([string.ascii_letters + string.digits + string.punctuation]),
        model_writer=model,
        model_type="char",
        vocab_size=128,
        hard_vocab_limit=False,
        character_coverage=1.0,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    return {"spiece_model": model.getvalue()}
