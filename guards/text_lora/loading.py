"""Applies a LoRA completely or not at all. ComfyUI's loader skips mismatched layers, and only logs them."""

import json
import math
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.utils
from comfy.model_patcher import ModelPatcher
from comfy.weight_adapter import LoRAAdapter

from ...host import files, guard_records
from ...utils import tensor_files
from . import base_model_detection, lora_layers
from .lora_layers import LoraLayer

LORA_DIRECTORY_KEY = "loras"
MAX_STRENGTH = 4.0
_DIFFUSERS_CONFIG_KEY = "lora_adapter_metadata"
_DENOISER_PREFIX = "diffusion_model."

# ComfyUI's patch key: a weight name, or (weight name, (axis, offset, length), ...) for a slice of a fused weight.
PatchKey = str | tuple[Any, ...]


def _read_peft_config(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    """Return the PEFT config, which diffusers stores in `metadata` and PEFT in a JSON file next to `path`."""
    if _DIFFUSERS_CONFIG_KEY in metadata:
        prefixed_config = json.loads(metadata[_DIFFUSERS_CONFIG_KEY])
        return {key.partition(".")[2]: value for key, value in prefixed_config.items()}
    config_path = path.with_name("adapter_config.json")
    if path.stem == "adapter_model" and config_path.exists():
        return dict(json.loads(config_path.read_bytes()))
    return {}


def read_lora(file_name: str) -> tuple[dict[str, LoraLayer], dict[str, Any]]:
    """Return the LoRA's layers by normalized name, and its metadata merged with its PEFT config."""
    path = files.find_model_file(LORA_DIRECTORY_KEY, file_name)
    if not path:
        raise ValueError(f"There is no LoRA {file_name!r} in ComfyUI's loras directory. Copy the file there.")
    try:
        tensors, metadata = comfy.utils.load_torch_file(str(path), safe_load=True, return_metadata=True)
        metadata = metadata or {}
        tensor_files.verify_checksum(tensors, metadata)
        config = _read_peft_config(path, metadata)
    except Exception as error:  # safetensors, pickle and json raise unrelated exception types.
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"{file_name} or its config is truncated or damaged ({cause}). Download or copy it again."
        ) from error
    return lora_layers.parse_layers(file_name, tensors, config), metadata | config


def _get_weight_name(patch_key: PatchKey) -> str:
    return patch_key if isinstance(patch_key, str) else patch_key[0]


def _get_patch_keys(model: ModelPatcher) -> dict[str, PatchKey]:
    """Return the patch keys of `model` by normalized layer name."""
    weight_names = model.model.state_dict().keys()
    # ComfyUI's key map also lists layers that this model lacks.
    key_map = comfy.lora.model_lora_keys_unet(model.model, {})
    return {
        lora_layers.normalize_layer_name(name): patch_key
        for name, patch_key in key_map.items()
        if _get_weight_name(patch_key) in weight_names
    }


def _describe_mismatch(model: ModelPatcher, layer: LoraLayer, patch_key: PatchKey | None) -> str | None:
    """Return the reason why `layer` cannot be applied to `model`, or None if it can."""
    if patch_key is None:
        return f"the model has no layer {layer.stored_name}"
    weight_shape = list(comfy.utils.get_attr(model.model, _get_weight_name(patch_key)).shape)
    if not isinstance(patch_key, str) and patch_key[1]:
        axis, _, length = patch_key[1]
        weight_shape[axis] = length
    expected_shape = weight_shape[0], math.prod(weight_shape[1:])
    if layer.shape != expected_shape:
        return f"{layer.stored_name} has the shape {layer.shape}, and the model's is {expected_shape}"
    return None


def load_lora(model: ModelPatcher, file_name: str, strength: float) -> tuple[ModelPatcher, list[str]]:
    """Return the patched clone of `model`, and the names of the patched layers in the model's order."""
    if not 0 <= strength <= MAX_STRENGTH:
        raise ValueError(
            f"Expected the LoRA's strength to be from 0 to {MAX_STRENGTH:g}, but got {strength}. "
            "A negative strength would steer toward offensive text."
        )
    layers, metadata = read_lora(file_name)
    patch_keys = _get_patch_keys(model)
    mismatches = []
    for name, layer in layers.items():
        if mismatch := _describe_mismatch(model, layer, patch_keys.get(name)):
            mismatches.append(mismatch)
    if mismatches:
        base_model = base_model_detection.detect_base_model(layers, metadata)
        raise ValueError(
            f"{file_name} does not fit this {type(model.model.model_config).__name__} model in {len(mismatches)} of "
            f"its {len(layers)} layers: {mismatches[0]}. It seems meant for {base_model}. "
            "Choose a LoRA that was trained on this model."
        )
    patches = {
        patch_keys[name]: LoRAAdapter(set(), (layer.up, layer.down, layer.alpha, None, layer.dora_scale, None))
        for name, layer in layers.items()
    }
    patched_model = model.clone()
    patched_model.add_patches(patches, strength)
    guard_records.add_record(patched_model, "text LoRA")
    patched_weight_names = {_get_weight_name(patch_key) for patch_key in patches}
    patched_layer_names = [
        weight_name.removeprefix(_DENOISER_PREFIX).removesuffix(".weight")
        for weight_name in model.model.state_dict()
        if weight_name in patched_weight_names
    ]
    return patched_model, patched_layer_names
