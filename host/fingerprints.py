"""Cache keys from configs and from samples of model weights."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

# Checkpoints often lack these weights, and ComfyUI then leaves their memory uninitialized.
_OPTIONAL_WEIGHT_PATTERN = re.compile(r"text_projection|logit_scale|lm_head|visual|vision")
_SAMPLED_ROW_COUNT = 8
_SAMPLED_COLUMN_COUNT = 128
_DIGEST_LENGTH = 16


def iterate_weights(patcher: ModelPatcher) -> Iterator[tuple[str, Tensor]]:
    """Yield the names and unpatched values of the weights, also while another clone's LoRA is merged into them."""
    for name, weight in patcher.model.named_parameters():
        if not _OPTIONAL_WEIGHT_PATTERN.search(name) and weight.numel():
            yield name, patcher.backup[name].weight if name in patcher.backup else weight


def sample_weight(weight: Tensor) -> Tensor:
    """Return the first columns of a few evenly spaced rows, which touches few pages of a memory-mapped file."""
    rows = weight.detach().reshape(len(weight) if weight.ndim > 1 else 1, -1)
    row_stride = max(1, len(rows) // _SAMPLED_ROW_COUNT)
    return rows[::row_stride, :_SAMPLED_COLUMN_COUNT].cpu()


def _create_type_error(value: Any, supported_types: str) -> TypeError:
    return TypeError(
        f"Cannot fingerprint a value of type {type(value).__qualname__}, so a stale cached result could be reused. "
        f"Convert it to {supported_types}."
    )


def _serialize_value(value: Any, is_strict: bool) -> Iterator[bytes]:
    """Yield the bytes of a config, weight or patch. An unsupported type raises if `is_strict`, and is else skipped."""
    if hasattr(value, "__tensor_flatten__"):  # a quantized tensor
        attribute_names, _ = value.__tensor_flatten__()
        yield from _serialize_value([getattr(value, name) for name in attribute_names], is_strict)
    elif torch.is_tensor(value):
        tensor = value.as_subclass(Tensor)
        yield f"{tuple(tensor.shape)} {tensor.dtype}".encode()
        yield sample_weight(tensor).flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _serialize_value(item, is_strict)
    elif isinstance(value, dict):
        yield from _serialize_value(list(value.items()), is_strict)
    elif is_dataclass(value):
        yield from _serialize_value(vars(value), is_strict)
    elif hasattr(value, "weights"):  # one of ComfyUI's weight adapters
        yield from _serialize_value([type(value).__name__, value.weights], is_strict)
    elif isinstance(value, str | int | float):
        yield repr(value).encode()
    elif is_strict and value is not None:
        raise _create_type_error(value, "a string, number, tensor, list, tuple, dict or dataclass")


def _encode_json_value(value: Any) -> str:
    """Encode the non-JSON values that tokenizers return, and raise `TypeError` for any other."""
    if isinstance(value, Tensor):
        return str(value)
    raise _create_type_error(value, "JSON types, or pass the result of `fingerprint_config`")


def fingerprint_config(config: Any) -> str:
    """Return a digest of `config`, which may contain dataclasses and tensors. Raise `TypeError` for unknown types.

    The field names of a dataclass are hashed, and its class name is not.
    """
    return hashlib.sha256(b"\0".join(_serialize_value(config, is_strict=True))).hexdigest()[:_DIGEST_LENGTH]


def compute_digest(metadata: Any, *patchers: ModelPatcher, include_patches: bool = True) -> str:
    """Return a digest of `metadata` and of a sample of each weight and, with `include_patches`, each patch.

    `metadata` must consist of JSON types, or `TypeError` is raised. Patches come from ComfyUI and from other packs, so
    their parts without data, such as conversion functions and dtypes, are skipped.
    """
    sha256 = hashlib.sha256(json.dumps(metadata, default=_encode_json_value).encode())
    for patcher in patchers:
        patches = sorted(patcher.patches.items()) if include_patches else []
        for chunk in _serialize_value([list(iterate_weights(patcher)), patches], is_strict=False):
            sha256.update(chunk)
    return sha256.hexdigest()[:_DIGEST_LENGTH]
