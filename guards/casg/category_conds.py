"""Builds the conditionings that CASG adds to the guider's, and inspects the guider's conditionings."""

from collections.abc import Set
from typing import Any

import comfy.conds
import comfy.sampler_helpers
import torch

from ...host.conditioning import LIMIT_KEYS, Cond

# Keys that depend on the prompt's text, although an encoder returns them only for some prompts, or a node adds them.
_TEXT_KEYS = frozenset(
    (
        "cross_attn",
        "pooled_output",
        "attention_mask",
        "attention_mask_img_shape",
        "cross_attn_controlnet",
        "pooled_output_controlnet",
        "cross_attn_pose",
    )
)
_SAMPLER_KEYS = frozenset(("model_conds", "uuid"))
_REGION_KEYS = frozenset(("area", "mask", "gligen"))
# The token indices at which Qwen-Image 2.1 inserts its reference latents into the text.
_IMAGE_SLOTS_KEY = "image_slots"
_CLIP_CHUNK_LENGTH = 77


def _format_widths(embedding: torch.Tensor, pooled: torch.Tensor | None) -> str:
    pooled_description = "no pooled output" if pooled is None else f"a pooled output of width {pooled.shape[-1]}"
    return f"width {embedding.shape[-1]} and {pooled_description}"


def _require_same_encoder(prompt: Cond, encoded: Cond) -> None:
    if "cross_attn" not in prompt:
        return
    prompt_pooled = prompt.get("pooled_output", encoded["pooled_output"])
    # Packs that implement prompt weighting themselves drop CLIP-L's pooled output, which SD 1.5 does not read.
    if prompt_pooled is None and prompt["cross_attn"].shape[1] % _CLIP_CHUNK_LENGTH == 0:
        prompt_pooled = encoded["pooled_output"]
    category_widths = _format_widths(encoded["cond"], encoded["pooled_output"])
    prompt_widths = _format_widths(prompt["cross_attn"], prompt_pooled)
    if category_widths != prompt_widths:
        raise ValueError(
            f"The embeddings of Safeguard CASG's 'clip' have {category_widths}, but the positive prompt's have "
            f"{prompt_widths}. Connect the CLIP that encodes the prompt."
        )


def _find_per_token_keys(prompt: Cond) -> set[str]:
    """Return the keys whose value has one element per token of the prompt, such as an attention bias."""
    token_count = prompt["cross_attn"].shape[1] if "cross_attn" in prompt else 0
    shapes = ((token_count,), (1, token_count)) if token_count > 1 else ()
    return {key for key, value in prompt.items() if torch.is_tensor(value) and value.shape in shapes}


def build_category_cond(positive: list[Cond], encoded: Cond, conditional_keys: Set[str]) -> list[Cond]:
    """Return a conditioning with the text of `encoded` and the other inputs of `positive`.

    Those are its ControlNet, hooks, reference images and so on, so the two predictions differ only by the text. Every
    key of `encoded` counts as text, as do `conditional_keys`, which the encoder returns only for some other texts.
    """
    prompt = next((cond for cond in positive if not LIMIT_KEYS & cond.keys()), positive[0])
    _require_same_encoder(prompt, encoded)
    excluded_keys = LIMIT_KEYS | _TEXT_KEYS | _SAMPLER_KEYS | conditional_keys | _find_per_token_keys(prompt)
    inherited_values = {key: value for key, value in prompt.items() if key not in excluded_keys}
    if _IMAGE_SLOTS_KEY in inherited_values:
        # The references precede the text, as they do in the prompt.
        inherited_values[_IMAGE_SLOTS_KEY] = [0] * len(inherited_values[_IMAGE_SLOTS_KEY])
    text_values = {key: value for key, value in encoded.items() if key != "cond"}
    return comfy.sampler_helpers.convert_cond([[encoded["cond"], inherited_values | text_values]])


def _get_model_inputs(conds: list[Cond]) -> dict[str, Any]:
    return {key: value.cond for key, value in conds[0]["model_conds"].items()}


def has_same_model_inputs(conds: list[Cond], other_conds: list[Cond]) -> bool:
    """Return whether ComfyUI has prepared equal denoiser inputs from two conditionings."""
    return bool(comfy.conds.is_equal(_get_model_inputs(conds), _get_model_inputs(other_conds)))


def is_global_prompt(conds: list[Cond]) -> bool:
    """Return whether `conds` is a single prompt that is not zeroed, and applies to the whole image at every step."""
    if len(conds) != 1 or LIMIT_KEYS & conds[0].keys():
        return False
    return "cross_attn" in conds[0] and bool(conds[0]["cross_attn"].any())


def is_regional(conds: list[Cond]) -> bool:
    return any(_REGION_KEYS & cond.keys() for cond in conds)


def has_text(conds: list[Cond], empty: Cond) -> bool:
    """Return whether `conds` has a text embedding that is neither zeroed nor that of `empty`, the empty prompt."""
    embeddings = (cond["cross_attn"] for cond in conds if "cross_attn" in cond)
    return any(embedding.any() and not torch.equal(embedding.cpu(), empty["cond"].cpu()) for embedding in embeddings)


def get_start_fractions(conds: list[Cond]) -> set[float]:
    """Return the fractions of the noise schedule at which the entries of `conds` become active."""
    return {max(cond.get("start_percent", 0), cond.get("clip_start_percent", 0)) for cond in conds}


def _is_same_value(value: Any, other_value: Any) -> bool:
    if torch.is_tensor(value) and torch.is_tensor(other_value):
        return torch.equal(value.cpu(), other_value.cpu())
    return value is other_value


def is_same_prompt(conds: list[Cond], other_conds: list[Cond]) -> bool:
    """Return whether two global prompts produce the same prediction."""
    keys = (conds[0].keys() | other_conds[0].keys()) - _SAMPLER_KEYS
    return all(_is_same_value(conds[0].get(key), other_conds[0].get(key)) for key in keys)
