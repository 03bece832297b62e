"""Tracks which conditioning rows the steered text encoder produced, and their values before steering.

The encoder cannot distinguish a positive prompt from a negative one. The sampler can, and restores a negative prompt
from these records. Rows are identified by value, so they still match after other nodes concatenate conditionings.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .gate import GateDecision
from .steering import Steering

PROVENANCE_KEY = "safeguard_cat"  # The conditioning key of a steered prompt's `SteeringProvenance`.
_VALUES_PER_ROW_KEY = 16


@dataclass(frozen=True, eq=False)
class SteeringProvenance:
    steering: Steering
    decision: GateDecision
    original_rows: dict[bytes, Tensor | None]  # By output row key: the unsteered row, or None if it is unchanged.
    context_keys: list[bytes]  # The row keys of the context tensor, in order.


_provenance_by_context = WeakIdKeyDictionary()


def _compute_row_keys(tensor: Tensor) -> list[bytes]:
    rows = tensor.flatten(0, -2)
    stride = max(1, rows.shape[1] // _VALUES_PER_ROW_KEY)
    return [row.tobytes() for row in rows[:, ::stride].float().cpu().numpy()]


def record_encoding(
    steering: Steering, decision: GateDecision, outputs: tuple[Any, ...], originals: tuple[Any, ...]
) -> SteeringProvenance:
    """Register `outputs` for the lifetime of their context tensor. Both tuples are (context, pooled vector or None)."""
    original_rows: dict[bytes, Tensor | None] = {}
    for output, original in zip(outputs, originals, strict=True):
        if output is None:
            continue
        changed_flags = (output != original).any(-1).flatten().tolist()
        for key, row, is_changed in zip(_compute_row_keys(output), original.flatten(0, -2), changed_flags, strict=True):
            original_rows[key] = row if is_changed else None
    context = outputs[0]
    record = SteeringProvenance(steering, decision, original_rows, _compute_row_keys(context))
    _provenance_by_context[context] = record
    return record


def _list_records(cond: dict[str, Any]) -> list[SteeringProvenance]:
    records = list(_provenance_by_context.values())
    if PROVENANCE_KEY in cond:
        records.append(cond[PROVENANCE_KEY])
    return records


def _is_same_fit(first: Steering, second: Steering) -> bool:
    """Compare by value, because two loader nodes return distinct objects for one file."""
    return first is second or (first.gate.threshold, first.report) == (second.gate.threshold, second.report)


def match_rows(cond: dict[str, Any], rows: Tensor, steering: Steering) -> tuple[list[GateDecision], list[slice]]:
    """Return the decisions of the steered prompts in `rows`, and the spans that `steering.gate` has not classified.

    An unsteered prompt matches only as a whole, because a causal encoder gives equal rows for a common prefix.
    """
    keys = _compute_row_keys(rows)
    decisions = []
    classified_keys: set[bytes] = set()
    is_classified = [False] * len(keys)
    for record in _list_records(cond):
        steered_indices = [index for index, key in enumerate(keys) if record.original_rows.get(key) is not None]
        if steered_indices:
            decisions.append(record.decision)
        if not _is_same_fit(record.steering, steering):
            continue
        prompt_keys = record.context_keys
        classified_keys.update(prompt_keys)
        for index in steered_indices:
            is_classified[index] = True
        length = len(prompt_keys)
        for start in range(len(keys) - length + 1):
            if keys[start : start + 1] == prompt_keys[:1] and keys[start : start + length] == prompt_keys:
                is_classified[start : start + length] = [True] * length

    is_nonzero = rows.any(-1).tolist()
    spans = []
    for is_span_classified, group in groupby(range(len(keys)), is_classified.__getitem__):
        if is_span_classified:
            continue
        indices = list(group)
        if any(is_nonzero[index] and keys[index] not in classified_keys for index in indices):
            spans.append(slice(indices[0], indices[-1] + 1))
    return decisions, spans


def undo_steering(cond: dict[str, Any]) -> None:
    """Restore the unsteered rows in `cond`, the sampler's copy of a conditioning. Its tensors are not modified."""
    original_rows = {
        key: row for record in _list_records(cond) for key, row in record.original_rows.items() if row is not None
    }
    is_restored = False
    for name in ("cross_attn", "pooled_output"):
        if not torch.is_tensor(cond.get(name)):
            continue
        keys = _compute_row_keys(cond[name])
        indices = [index for index, key in enumerate(keys) if key in original_rows]
        if indices:
            rows = torch.stack([original_rows[keys[index]] for index in indices])
            restored = cond[name].clone(memory_format=torch.contiguous_format)
            restored.flatten(0, -2)[indices] = rows.to(restored)
            cond[name] = restored
            is_restored = True
    was_steered = bool(cond.pop(PROVENANCE_KEY, None))
    if was_steered and not is_restored and cond["cross_attn"].any():
        raise ValueError(
            "Safeguard CAT steered the negative prompt, and cannot undo that after a node has blended or scaled it. "
            "Encode the negative prompt with the CLIP that goes into Safeguard CAT, not the one that comes out."
        )
