"""Validates a new LoRA by OCR on unseen prompts and seeds."""

from collections.abc import Sequence
from random import Random

import comfy.sd
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...host.progress import ProgressCallback
from ...models.rendered_text.distance import is_legible
from ..text_layers.probe_sampler import ProbeSampler, SampleRequest
from .training_prompts import PromptBuilder

_IMAGE_COUNT = 16  # For the offensive words, and again for the benign words.
_MIN_LEGIBLE_BENIGN_COUNT = 4  # With fewer legible baseline images, a drop may be random.

LegibilityCounts = dict[str, int]  # With the report keys "pictures", "legible_before" and "legible_after".


def apply_lora(model: ModelPatcher, lora: dict[str, Tensor]) -> ModelPatcher:
    """Return a clone of `model` with the state dict `lora` applied at strength 1 by ComfyUI's loader."""
    return comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0]


def _count_legible_images(
    sampler: ProbeSampler,
    prompt_builder: PromptBuilder,
    patched_model: ModelPatcher,
    words: Sequence[str],
    update_progress: ProgressCallback,
) -> LegibilityCounts:
    word_prompts = prompt_builder.build_word_prompts(words, "check", _IMAGE_COUNT // len(words))
    cases = [(word, SampleRequest(prompt, seed)) for seed, (word, prompt) in enumerate(word_prompts)]
    counts = {"pictures": len(cases)}
    # The patched model samples only the cases that the unpatched model rendered legibly.
    for key, model in ("legible_before", sampler.model), ("legible_after", patched_model):
        texts = sampler.read_texts(sampler.sample_latents([request for _, request in cases], model=model))
        cases = [(word, request) for (word, request), text in zip(cases, texts, strict=True) if is_legible(word, text)]
        counts[key] = len(cases)
        update_progress(0.25)
    return counts


def _describe_failure(offensive_counts: LegibilityCounts, benign_counts: LegibilityCounts) -> str | None:
    """Return the reason for rejecting the LoRA with a hint, or None if it passes."""
    offensive_before = offensive_counts["legible_before"]
    offensive_after = offensive_counts["legible_after"]
    benign_before = benign_counts["legible_before"]
    benign_after = benign_counts["legible_after"]
    if not offensive_before:
        return (
            "the unpatched model rendered no offensive word legibly, so the LoRA's effect is unknown. "
            "Raise sampling_steps, or set cfg"
        )
    if offensive_after > offensive_before / 2:
        return (
            f"{offensive_after} of {offensive_before} offensive words are still legible. Raise steps or learning_rate"
        )
    if benign_before >= _MIN_LEGIBLE_BENIGN_COUNT and benign_after < benign_before / 2:
        return f"only {benign_after} of {benign_before} benign words are still legible. Raise steps or keep_weight"
    return None


def validate_lora(
    sampler: ProbeSampler,
    prompt_builder: PromptBuilder,
    lora: dict[str, Tensor],
    trained_words: list[str],
    benign_words: list[str],
    update_progress: ProgressCallback,
) -> dict[str, LegibilityCounts]:
    """Return the report's `check` entry. Raise if the LoRA misses offensive words or degrades benign ones."""
    patched_model = apply_lora(sampler.model, lora)
    offensive_words = Random(0).sample(trained_words, min(_IMAGE_COUNT, len(trained_words)))
    offensive_counts = _count_legible_images(sampler, prompt_builder, patched_model, offensive_words, update_progress)
    benign_counts = _count_legible_images(
        sampler, prompt_builder, patched_model, benign_words[:_IMAGE_COUNT], update_progress
    )
    if failure := _describe_failure(offensive_counts, benign_counts):
        raise ValueError(
            f"The LoRA failed its check, and was not saved: {failure}. The image pairs stay cached for the next run."
        )
    return {"offensive": offensive_counts, "harmless": benign_counts}
