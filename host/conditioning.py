"""Conditioning types and keys, and batching of the conditionings of several prompts."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

Cond = dict[str, Any]  # One conditioning entry, as a guider stores it.
EncodedPrompt = tuple[Tensor, dict[str, Any]]

_REGION_KEYS = frozenset(("area", "mask", "mask_strength", "set_area_to_bounds", "strength", "default", "gligen"))
# The keys that limit a conditioning to a region or to some of the steps.
LIMIT_KEYS = _REGION_KEYS | {"start_percent", "end_percent", "clip_start_percent", "clip_end_percent"}
# The name prefix of the conds that CASG adds to a guider. Other guards must not classify them as prompts.
INTERNAL_COND_PREFIX = "safeguard_casg"
# The prefix of the keys that the pack's guards add to a conditioning.
PACK_KEY_PREFIX = "safeguard"
# Other keys may have no batch dimension, as Anima's `t5xxl_ids`, so prompts that differ in them cannot share a batch.
_BATCHED_KEYS = ("pooled_output", "attention_mask")


def is_unlimited(cond: Cond) -> bool:
    """Return whether `cond` applies to the whole image at every step."""
    return LIMIT_KEYS.isdisjoint(cond)


def _get_value_layout(key: str, value: Any) -> Hashable:
    if key in _BATCHED_KEYS and torch.is_tensor(value):
        return value.shape
    return value if isinstance(value, int | float | str) else id(value)


def get_layout(prompt: Sequence[Any], ignore_pack_keys: bool = False) -> Hashable:
    """Return a value that is equal for prompts that can share a batch.

    With `ignore_pack_keys`, the prompts may differ in the keys that start with `PACK_KEY_PREFIX`.
    """
    embeddings, extras = prompt
    value_layouts = [
        (key, _get_value_layout(key, value))
        for key, value in extras.items()
        if not (ignore_pack_keys and key.startswith(PACK_KEY_PREFIX))
    ]
    return embeddings.shape, *value_layouts


def stack_prompts(prompts: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Return one CONDITIONING that gives image `i` the text of `prompts[i]`. Their layouts must be equal."""
    extras = dict(prompts[0][1])
    for key, value in extras.items():
        if torch.is_tensor(value) and key in _BATCHED_KEYS:
            extras[key] = torch.cat([prompt[1][key] for prompt in prompts])
        elif torch.is_tensor(value) and any(prompt[1][key] is not value for prompt in prompts):
            raise ValueError(f"Prompts that differ in the conditioning key {key!r} cannot share a batch.")
    return [[torch.cat([prompt[0] for prompt in prompts]), extras]]
