"""Infers the base model of a LoRA, for error messages."""

import re

from .lora_layers import LoraLayer

_UNET_BLOCK = r"(?:input|output|middle|down|up|mid)_block"
# Rows of (pattern for a normalized layer name, input width or None for any, base model). The first match wins.
_LAYER_SIGNATURES: list[tuple[str, int | None, str]] = [
    (rf"{_UNET_BLOCK}.*attn2_to_[kv]", 768, "SD 1.5"),
    (rf"{_UNET_BLOCK}.*attn2_to_[kv]", 1024, "SD 2"),
    (rf"{_UNET_BLOCK}.*attn2_to_[kv]", 2048, "SDXL"),
    (_UNET_BLOCK, None, "a UNet such as SD 1.5 or SDXL"),
    (r"double_blocks|single_(?:transformer_)?blocks", None, "Flux or Flux2"),
    (r"transformer_blocks_\d+_(?:img|txt)_m", None, "Qwen-Image"),
    (r"(?:joint|transformer)_blocks", 1536, "SD3 or SD3.5 Medium"),
    (r"(?:joint|transformer)_blocks", 2432, "SD3.5 Large"),
    (r"joint_blocks", None, "SD3"),
    (r"transformer_blocks", 3072, "Flux or Qwen-Image"),
    (r"transformer_blocks", None, "SD3, Flux or Qwen-Image"),
    (r"layers_\d+_(?:attention|feed_forward)", None, "Z-Image, Lumina or Ideogram 4"),
    (r"blocks_\d+_attn_w[qkvo]", None, "Krea 2"),
    (r"blocks_\d+_(?:self_attn|cross_attn|attn[12]|ffn)", None, "Wan"),
]
# Written by training tools. The layers take precedence, because these keys often hold a default value.
_METADATA_KEYS = ("modelspec.architecture", "ss_base_model_version", "base_model_name_or_path")
_MAX_NAME_LENGTH = 80


def detect_base_model(layers: dict[str, LoraLayer], metadata: dict[str, object]) -> str:
    """Return a description of the base model. `layers` is keyed by normalized layer name."""
    for pattern, input_width, base_model in _LAYER_SIGNATURES:
        for name, layer in layers.items():
            if re.match(pattern, name) and input_width in (None, layer.shape[1]):
                return base_model
    for key in _METADATA_KEYS:
        if metadata.get(key):
            return str(metadata[key])[:_MAX_NAME_LENGTH]
    return "a model that Safeguard does not know"
