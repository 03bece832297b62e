"""Finds and replaces the models, CLIPs and VAEs inside another pack's pipe, whatever its layout."""

import copy
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import comfy.model_base
import comfy.model_patcher
import comfy.sd
import torch

MAX_DEPTH = 8
_OPAQUE_TYPES = (torch.Tensor, torch.nn.Module, comfy.model_patcher.ModelPatcher, comfy.sd.CLIP, comfy.sd.VAE)
_CODE_TYPES = (type, FunctionType, MethodType, ModuleType)


def is_model(value: Any) -> bool:
    """Return whether `value` is a MODEL. ControlNets and encoders are in a ModelPatcher too."""
    return isinstance(value, comfy.model_patcher.ModelPatcher) and isinstance(value.model, comfy.model_base.BaseModel)


def is_clip(value: Any) -> bool:
    return isinstance(value, comfy.sd.CLIP)


def is_vae(value: Any) -> bool:
    return isinstance(value, comfy.sd.VAE)


def _get_members(value: Any) -> dict[Any, Any] | None:
    """Return the members of a container or of another pack's object, or None for any other value."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    is_host_object = type(value).__module__.startswith("comfy.")
    if is_host_object or isinstance(value, _OPAQUE_TYPES + _CODE_TYPES):
        return None
    return getattr(value, "__dict__", None) or None


def _replace_members(value: Any, replacements: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        members = (replacements.get(index, member) for index, member in enumerate(value))
        return getattr(value, "_make", type(value))(members)
    duplicate = copy.copy(value)
    target = duplicate if isinstance(value, dict | list) else vars(duplicate)
    for key, member in replacements.items():
        target[key] = member
    return duplicate


def _map_value(value: Any, transform: Callable[[Any], Any], depth: int, results: dict[int, Any]) -> Any:
    if id(value) not in results:
        results[id(value)] = value  # Terminates the recursion in a cycle.
        members = _get_members(value) if depth < MAX_DEPTH else None
        if members is None:
            results[id(value)] = transform(value)
        else:
            mapped = {key: _map_value(member, transform, depth + 1, results) for key, member in members.items()}
            replacements = {key: result for key, result in mapped.items() if result is not members[key]}
            if replacements:
                results[id(value)] = _replace_members(value, replacements)
    return results[id(value)]


def map_leaves(pipe: Any, transform: Callable[[Any], Any]) -> Any:
    """Return `pipe` with `transform` applied once to each leaf. Only the containers around a new leaf are copied."""
    return _map_value(pipe, transform, 0, {})


def get_leaves(pipe: Any) -> list[Any]:
    leaves = []

    def collect_leaf(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(pipe, collect_leaf)
    return leaves
