"""Runs the pack's auxiliary models, such as the OCR and the classifiers, under ComfyUI's memory management."""

import re
from collections.abc import Callable
from weakref import WeakKeyDictionary

import comfy.model_management
import comfy.model_patcher
import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from . import downloads, files

WORKING_MEMORY_BYTES = 1 << 30
# A directory name, or a repository id with an optional revision. No path segment starts with a dot.
_MODEL_NAME_PATTERN = re.compile(r"(?P<name>\w[\w .-]*(?P<repository>/\w[\w.-]*)?)(@(?P<revision>\w[\w.-]*))?")

# In bytes, after a full load. It can be below model_size(), which counts tensors that loaded_size() omits.
_loaded_sizes: WeakKeyDictionary[ModelPatcher, int] = WeakKeyDictionary()


def select_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 for a CPU with instructions for it, where it is faster, and otherwise float32."""
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def create_patcher(model: nn.Module) -> ModelPatcher:
    """Prepare `model` for inference, and return a patcher that loads it on the text encoder's device."""
    device = comfy.model_management.text_encoder_device()
    model = model.eval().requires_grad_(False).to(select_dtype(device))
    # With dynamic VRAM, main.py rebinds CoreModelPatcher. Loading a static patcher would evict the dynamic models.
    return comfy.model_patcher.CoreModelPatcher(
        model, load_device=device, offload_device=comfy.model_management.text_encoder_offload_device()
    )


def _get_resident_patchers() -> list[ModelPatcher]:
    """Return the auxiliary models that ComfyUI has neither unloaded nor partly offloaded since `load_models`."""
    return [
        patcher
        for patcher in comfy.model_management.loaded_models()
        if patcher in _loaded_sizes and patcher.loaded_size() >= _loaded_sizes[patcher]
    ]


def _has_working_memory(patcher: ModelPatcher) -> bool:
    """Dynamic models release memory on demand, and ComfyUI frees none on the CPU."""
    if patcher.is_dynamic() or patcher.load_device == torch.device("cpu"):
        return True
    return bool(comfy.model_management.get_free_memory(patcher.load_device) >= WORKING_MEMORY_BYTES)


def load_models(*patchers: ModelPatcher) -> None:
    """Make `patchers` resident on their device, with `WORKING_MEMORY_BYTES` free. Cheap enough to call per image."""
    resident = _get_resident_patchers()
    if all(patcher in resident and _has_working_memory(patcher) for patcher in patchers):
        return
    # With --disable-smart-memory, ComfyUI unloads every model that is not in the request.
    requested = [*patchers, *resident] if comfy.model_management.DISABLE_SMART_MEMORY else list(patchers)
    # These models do not use ComfyUI's layer classes, so they cannot run partly offloaded.
    comfy.model_management.load_models_gpu(requested, memory_required=WORKING_MEMORY_BYTES, force_full_load=True)
    _loaded_sizes.update({patcher: patcher.loaded_size() for patcher in requested})


def load_named_model(
    model_name: str, create_model: Callable[..., nn.Module], role: str, example_name: str
) -> ModelPatcher:
    """Load a transformers model from Hugging Face (`owner/name[@revision]`) or a directory in models/safeguard.

    `role`, such as "classifier", and `example_name` appear in error messages.
    """
    model_name = files.normalize_separators(model_name)
    models_directory = downloads.get_model_directory("")
    hint = (
        f"Enter a Hugging Face model such as {example_name}, or the name of a directory in {models_directory} "
        "that contains a model in transformers' format."
    )
    match = _MODEL_NAME_PATTERN.fullmatch(model_name)
    if not match or not (match["repository"] or downloads.get_model_directory(model_name).is_dir()):
        raise ValueError(f"There is no {role} {model_name!r}. {hint}")
    try:
        if match["repository"]:
            revision = match["revision"] or "main"
            cache_directory = downloads.get_model_directory("hub")
            model = create_model(match["name"], revision=revision, cache_dir=cache_directory, use_safetensors=True)
        else:
            model = create_model(downloads.get_model_directory(model_name))
        return create_patcher(model)
    except Exception as error:
        raise ValueError(f"The {role} {model_name!r} cannot be used: {error}. {hint}") from error
