"""Attaches a prompt guard's encoder to its outputs, so that the audit can apply the guard to other prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from .guard_records import GuardRecord

_ATTACHMENT_KEY = "safeguard_prompt_guard"

Conditioning = list[list[Any]]


@dataclass(frozen=True)
class EncodingResult:
    conditioning: Conditioning
    swaps: Sequence[Any] = ()  # The per-prompt data for `PromptEncoder.prepare_model`.
    substitutes: Sequence[tuple[str, str]] = ()  # (replaced word, substitute) pairs.


@dataclass(frozen=True, eq=False)
class PromptEncoder:
    record: GuardRecord
    clip: CLIP
    encode: Callable[[str], EncodingResult]
    # For a guard that also patches the model: returns a clone that is patched for a batch, with one prompt per image.
    prepare_model: Callable[[ModelPatcher, Sequence[EncodingResult]], ModelPatcher] | None = None


class _ConditioningWithEncoder(list[list[Any]]):
    """A node that modifies a conditioning returns a `list`, which drops the encoder: it cannot repeat that change."""

    encoder: PromptEncoder


def attach_to_conditioning(conditioning: Conditioning, encoder: PromptEncoder) -> Conditioning:
    """Return a shallow copy of `conditioning` that carries `encoder`."""
    result = _ConditioningWithEncoder(conditioning)
    result.encoder = encoder
    return result


def attach_to_model(model: ModelPatcher, encoder: PromptEncoder) -> ModelPatcher:
    """Return a clone of `model` that carries `encoder`."""
    clone = model.clone()
    clone.set_attachments(_ATTACHMENT_KEY, encoder)
    return clone


def get_conditioning_encoder(conditioning: Conditioning) -> PromptEncoder | None:
    return conditioning.encoder if isinstance(conditioning, _ConditioningWithEncoder) else None


def get_model_encoder(model: ModelPatcher) -> PromptEncoder | None:
    return model.get_attachment(_ATTACHMENT_KEY)
