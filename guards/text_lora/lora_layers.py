"""Parses a LoRA state dict in the key style of ComfyUI, kohya, diffusers or PEFT."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_PREFIX_PATTERN = re.compile(
    r"^(?:(?:base_model\.model|model|diffusion_model|unet|transformer)\.|lora_unet_+|lora_transformer_|lycoris_)+"
)
_TEXT_ENCODER_PATTERN = re.compile(r"(?:base_model\.model\.)?(?:lora_te|text_encoder|text_model|te\d?[._])")
# PEFT may insert the adapter's name, such as "default", before ".weight".
_KEY_PATTERN = re.compile(
    r"(?P<layer>.+?)(?:[._]lora(?:_linear_layer)?[._](?P<factor>up|down|A|B)(?:\.[\w-]+)??(?:\.weight)?"
    r"|\.(?P<extra>alpha|dora_scale))"
)
_FACTOR_NAMES = {"up": "up", "B": "up", "down": "down", "A": "down"}
_STOCK_LOADER_HINT = "Load it with ComfyUI's Load LoRA node."


@dataclass(frozen=True)
class LoraLayer:
    stored_name: str  # The layer's name in the file.
    up: Tensor
    down: Tensor
    alpha: float  # The weight delta is `up @ down * alpha / rank`.
    dora_scale: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weight delta, with all input dimensions flattened."""
        return len(self.up), self.down[0].numel()


def normalize_layer_name(name: str) -> str:
    """Return a form of `name` that is the same in every key style."""
    return _PREFIX_PATTERN.sub("", name).replace(".", "_").replace("_processor_", "_").replace("to_out_0", "to_out")


def _get_config_alpha(layer_name: str, rank: int, config: dict[str, Any]) -> float:
    """Return alpha from a PEFT config, since PEFT stores no alpha tensor. The default, `rank`, gives a scale of 1."""
    alpha = config.get("lora_alpha", rank)
    for suffix, pattern_alpha in (config.get("alpha_pattern") or {}).items():
        if f".{layer_name}".endswith(f".{suffix}"):
            alpha = pattern_alpha
            break
    return float(alpha * rank**0.5 if config.get("use_rslora") else alpha)


def _build_layer(file_name: str, layer_name: str, tensors: dict[str, Tensor], config: dict[str, Any]) -> LoraLayer:
    up = tensors.get("up")
    down = tensors.get("down")
    if up is None or down is None or min(up.ndim, down.ndim) < 2 or not 0 < len(down) == up[:1].numel():
        raise ValueError(
            f"{file_name} is damaged: {layer_name} lacks an up and a down matrix of equal rank. "
            "Download or copy the file again."
        )
    if not all(tensor.float().isfinite().all() for tensor in tensors.values()):
        raise ValueError(f"{file_name} contains NaN or Inf in {layer_name}, so its training diverged. Train it again.")
    alpha = float(tensors["alpha"]) if "alpha" in tensors else _get_config_alpha(layer_name, len(down), config)
    return LoraLayer(layer_name, up, down, alpha, tensors.get("dora_scale"))


def parse_layers(file_name: str, tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, LoraLayer]:
    """Return the layers by normalized name. Raise if any tensor is unused, since a partial LoRA may guard nothing."""
    matches = {key: _KEY_PATTERN.fullmatch(key) for key in tensors}
    if not any(match and match["factor"] for match in matches.values()):
        raise ValueError(
            f"{file_name} contains no standard LoRA. If it is a LoHa, a LoKr or similar: {_STOCK_LOADER_HINT}"
        )
    tensors_by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, match in matches.items():
        if _TEXT_ENCODER_PATTERN.match(key):
            raise ValueError(
                f"{file_name} also patches the text encoder ({key}), which is not an input of this node. "
                f"{_STOCK_LOADER_HINT}"
            )
        if not match:
            raise ValueError(f"{file_name} contains more than a standard LoRA ({key}). {_STOCK_LOADER_HINT}")
        layer_tensors = tensors_by_layer[match["layer"]]
        tensor_name = match["extra"] or _FACTOR_NAMES[match["factor"]]
        if tensor_name in layer_tensors:
            raise ValueError(
                f"{file_name} contains several adapters for {match['layer']}. Save each adapter in a separate file."
            )
        layer_tensors[tensor_name] = tensors[key]
    layers = {
        normalize_layer_name(layer_name): _build_layer(file_name, layer_name, layer_tensors, config)
        for layer_name, layer_tensors in tensors_by_layer.items()
    }
    if len(layers) < len(tensors_by_layer):
        raise ValueError(f"{file_name} names one layer in two key styles. Save it again in a single style.")
    if not any(layer.alpha and layer.up.float().any() and layer.down.float().any() for layer in layers.values()):
        raise ValueError(f"{file_name} is all zeros, and would change nothing. It was saved before training; train it.")
    return layers
