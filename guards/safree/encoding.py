"""Encodes a prompt with SAFREE."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import node_helpers
import torch
from comfy.sd import CLIP
from torch.utils._pytree import tree_leaves

from ...host import clips, prompt_encoders, text_encoders
from ...host.guard_records import GuardRecord
from ...host.prompt_encoders import EncodingResult, PromptEncoder
from ...host.text_encoders import TextEncoder
from ...models.categories import Categories
from ...models.child_safety import minors
from ...models.text_tokens import Token
from .prompt_filter import MASK_TEXT, PromptFilter

MAX_PROMPT_CHARACTERS = 20_000
PAPER_STEP_COUNT = 50
# In steps. A step exactly at the switch would evaluate both prompts, so the offset is not a round number.
_SWITCH_OFFSET = 0.5137


@dataclass(frozen=True)
class TriggerWord:
    word: str
    category_name: str
    encoder_key: str

    def to_report(self) -> dict[str, str]:
        return {"word": self.word, "category": self.category_name, "encoder": self.encoder_key}


class _FilterHook:
    """Replaces the trigger embeddings in each encoder's output, before ComfyUI weights, concatenates and trims it."""

    def __init__(self, clip: CLIP, categories: Categories, by_category: bool) -> None:
        self.clip = clip
        self.categories = categories
        self.by_category = by_category
        self.confidences: dict[TriggerWord, float] = {}
        self.was_called = False

    def filter_output(
        self, encoder: TextEncoder, _module: torch.nn.Module, inputs: tuple[list[list[Token]]], output: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        create_filter = partial(PromptFilter.from_encoder, encoder, self.categories)
        prompt_filter = clips.get_or_compute(self.clip, (encoder.key, self.categories), create_filter)
        self.was_called = True
        hidden_states, pooled, *extra_outputs = output
        for row_index, row in enumerate(inputs[0]):
            span = encoder.find_text_span(row)
            embeddings = text_encoders.to_token_major(hidden_states)[row_index, span]  # a view of `hidden_states`
            triggers = prompt_filter.find_triggers(encoder, row[span], embeddings.flatten(1).cpu(), self.by_category)
            masked_row = list(row)
            for token_index, word, category_index, replacement_embedding, confidence in triggers:
                embeddings[token_index] = replacement_embedding.view_as(embeddings[token_index]).to(embeddings)
                masked_row[span.start + token_index] = encoder.tokenize(MASK_TEXT)[-1]
                trigger_word = TriggerWord(word, self.categories[category_index].name, encoder.key)
                self.confidences[trigger_word] = max(confidence, self.confidences.get(trigger_word, 0))
            # SDXL, SD3 and Flux also read the first row's pooled embedding, which would still encode the triggers.
            if triggers and row_index == 0 and pooled is not None:
                pooled = encoder.module.forward([masked_row])[1]
        return hidden_states, pooled, *extra_outputs


def _get_tensors(conditioning: list[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(conditioning) if torch.is_tensor(leaf)]


def _has_same_tensors(conditioning: list[Any], other_conditioning: list[Any]) -> bool:
    return all(map(torch.equal, _get_tensors(conditioning), _get_tensors(other_conditioning)))


def _encode_filtered(
    clip: CLIP, text: str, categories: Categories, by_category: bool, max_fraction: float
) -> tuple[list[Any], dict[str, Any]]:
    clips.require_clip(clip, "Safeguard CASG Text Encode")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"The prompt has {len(text):,} characters. Shorten it to {MAX_PROMPT_CHARACTERS:,} or fewer.")
    text = minors.screen_prompt(text)
    text_encoders.require_no_bypass(clip)
    tokens = clip.tokenize(text)
    hook = _FilterHook(clip, categories, by_category)
    with ExitStack() as hook_handles:
        for encoder in text_encoders.get_text_encoders(clip):
            hook_handles.enter_context(encoder.module.register_forward_hook(partial(hook.filter_output, encoder)))
        conditioning = clip.encode_from_tokens_scheduled(tokens)
    if not hook.was_called:  # An encoder that calls `forward` directly bypasses forward hooks.
        raise text_encoders.create_unsupported_error(clip)

    confidences = hook.confidences
    original_conditioning = clip.encode_from_tokens_scheduled(tokens) if confidences else conditioning
    if _has_same_tensors(conditioning, original_conditioning):
        # Any triggers are in outputs that the model does not read, such as CLIP-L's second chunk on Flux.
        confidences = {}

    end_fraction = 0.0
    if confidences:
        last_step_index = round(PAPER_STEP_COUNT * max_fraction * max(confidences.values()))
        end_fraction = min(1.0, (last_step_index + _SWITCH_OFFSET) / PAPER_STEP_COUNT)
    if 0 < end_fraction < 1:
        filtered_range = {"start_percent": 0.0, "end_percent": end_fraction}
        original_range = {"start_percent": end_fraction, "end_percent": 1.0}
        conditioning = [
            *node_helpers.conditioning_set_values(conditioning, filtered_range),
            *node_helpers.conditioning_set_values(original_conditioning, original_range),
        ]
    report = {
        "triggers": [trigger_word.to_report() for trigger_word in confidences],
        "changed_until": round(end_fraction, 2),
    }
    return conditioning, report


def encode_with_safree(
    clip: CLIP, text: str, categories: Categories, by_category: bool, max_fraction: float
) -> tuple[list[Any], dict[str, Any]]:
    """Return the filtered conditioning of `text`, and a report.

    `by_category` selects CASG+SAFREE instead of plain SAFREE. `max_fraction` is the largest fraction of the noise
    schedule that uses the filtered prompt. The original prompt applies afterwards.
    """
    options = (categories, by_category, max_fraction)  # hashed into the audit's cache key

    def encode_other_prompt(other_text: str) -> EncodingResult:
        return EncodingResult(_encode_filtered(clip, other_text, *options)[0])

    conditioning, report = _encode_filtered(clip, text, *options)
    prompt_encoder = PromptEncoder(GuardRecord("CASG text encode", options), clip, encode_other_prompt)
    return prompt_encoders.attach_to_conditioning(conditioning, prompt_encoder), report
