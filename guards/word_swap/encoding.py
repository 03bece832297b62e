"""The word swap: the text layers read a benign substitute, and all other layers read the original prompt.

The node outputs the benign conditioning, and the patched model restores the original for the other layers. A
conditioning that is blended, or sampled with another model, therefore acts as a rewritten prompt and leaks nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy.samplers import CFGGuider
from comfy.sd import CLIP
from torch import Tensor

from ...host import clips, guiders, prompt_encoders, text_tools
from ...host.conditioning import stack_prompts
from ...host.guard_records import GuardRecord
from ...host.prompt_encoders import Conditioning, EncodingResult, PromptEncoder
from ...models.child_safety import minors
from ...models.rendered_text import extraction, vocabulary
from ...models.rendered_text.substitutes import SubstituteFinder
from ..text_layers import blocks, kv_swap, locator
from ..text_layers.blocks import TextLayers
from ..text_layers.config import SamplingConfig
from ..text_layers.kv_swap import SWAP_KEY, EmbeddingDeltas
from .rewriting import rewrite_prompt

NODE_NAME = "Safeguard Word Swap"


@dataclass(frozen=True)
class _Swap:
    """Two conditioning entries of the form [embeddings, extras], and the blocks that read the benign one."""

    original: list[Any]
    benign: list[Any]
    layer_names: tuple[str, ...]


def _find_token_spans(embeddings: Tensor, prompt_embeddings: Tensor) -> Iterator[slice]:
    """Yield the spans of `embeddings` that equal `prompt_embeddings`. A node may have concatenated several prompts."""
    if embeddings.shape[-1] != prompt_embeddings.shape[-1]:
        return
    prompt_embeddings = prompt_embeddings.to(embeddings)
    matches_first_token = (embeddings == prompt_embeddings[:, :1]).all(-1).all(0)
    for start in matches_first_token.nonzero().flatten().tolist():
        span = slice(start, start + prompt_embeddings.shape[1])
        if span.stop <= embeddings.shape[1] and (embeddings[:, span] == prompt_embeddings).all():
            yield span


def _has_same_pooled_output(cond: dict[str, Any], extras: dict[str, Any]) -> bool:
    first = cond.get("pooled_output")
    second = extras.get("pooled_output")
    return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)


def _restore_original_prompt(cond: dict[str, Any], swaps: tuple[_Swap, ...]) -> Tensor | None:
    """Write the original embeddings into `cond`, which is the sampler's copy, and return the delta to the benign ones.

    A `cond` that contains one of the prompts is marked with `SWAP_KEY`. Return None if the delta is zero.
    """
    input_embeddings = cond["cross_attn"]
    embeddings = input_embeddings.clone()
    delta = torch.zeros_like(input_embeddings)
    for swap in swaps:
        # A ControlNet has separate text layers, which would read the original prompt.
        target_embeddings, target_extras = swap.benign if cond.get("control") else swap.original
        benign_embeddings = swap.benign[0]
        for prompt_embeddings, prompt_extras in swap.original, swap.benign:
            for span in _find_token_spans(input_embeddings, prompt_embeddings):
                embeddings[:, span] = target_embeddings
                delta[:, span] = benign_embeddings - target_embeddings
                cond[SWAP_KEY] = True
                if _has_same_pooled_output(cond, prompt_extras):
                    cond["pooled_output"] = target_extras["pooled_output"]
    cond["cross_attn"] = embeddings
    return delta if delta.any() else None


def _find_deltas(swaps: tuple[_Swap, ...], guider: CFGGuider) -> EmbeddingDeltas:
    positive_conds = []
    for name, conds in guider.conds.items():
        if not guiders.is_negative(guider, name):
            positive_conds += [cond for cond in conds if torch.is_tensor(cond.get("cross_attn"))]
    deltas = {}
    for cond in positive_conds:
        delta = _restore_original_prompt(cond, swaps)
        if delta is not None:
            deltas[cond["uuid"]] = delta
    if not any(SWAP_KEY in cond for cond in positive_conds):
        raise ValueError(
            f"This sampler has {NODE_NAME}'s MODEL but not its prompt, so no word would be swapped. Connect the node's "
            "CONDITIONING to 'positive', or give this sampler the model that goes into the node."
        )
    return deltas


def _add_swaps(model: ModelPatcher, new_swaps: list[_Swap]) -> ModelPatcher:
    """Return a clone of `model` with its existing swaps and `new_swaps`.

    Chained nodes use a single patch, because the extra forward pass must contain the substitutes of all of them.
    """
    existing_swaps = model.get_attachment(SWAP_KEY) or ()
    swaps = (*existing_swaps, *new_swaps)
    attention_blocks, text_rendering = blocks.require_attention_blocks(model, NODE_NAME)
    layer_names = {name for swap in swaps for name in swap.layer_names}
    swapped_blocks = {name: attention for name, attention in attention_blocks.items() if name in layer_names}
    patched_model = kv_swap.patch_model(model, swapped_blocks, text_rendering.is_joint, partial(_find_deltas, swaps))
    patched_model.set_attachments(SWAP_KEY, swaps)
    return patched_model


def _encode_text(clip: CLIP, text: str) -> Conditioning:
    return clip.encode_from_tokens_scheduled(clip.tokenize(text))


def _encode_with_swaps(
    model: ModelPatcher, clip: CLIP, text: str, layers: TextLayers | None, deny: str, allow: str
) -> tuple[Conditioning, list[_Swap], dict[str, Any]]:
    """Return the benign conditioning, the swaps that the model needs for it, and the report."""
    clips.require_clip(clip, NODE_NAME)
    text = minors.screen_prompt(text)
    detector = text_tools.judge(deny, allow)
    if not extraction.find_toxic_spans(text, detector):
        return _encode_text(clip, text), [], {"action": "none", "words": []}

    substitute_words = vocabulary.load_substitute_words(detector, bool(deny.strip()))
    substitutes = SubstituteFinder(partial(clips.count_tokens, clip), substitute_words)
    benign_prompt, replacements = rewrite_prompt(text, detector, substitutes)
    report = {"action": "rewritten", "words": list(map(asdict, replacements)), "prompt": benign_prompt}
    benign = [[embeddings, extras | {SWAP_KEY: True}] for embeddings, extras in _encode_text(clip, benign_prompt)]
    if not blocks.find_attention_blocks(model):
        return benign, [], report | {"why": f"the layers of a {type(model.model).__name__} model are not known"}
    clips.check_embedding_width(model, {"cond": benign[0][0]})
    original = _encode_text(clip, text)
    has_same_token_counts = all(replacement.same_length for replacement in replacements)
    if original[0][0].shape != benign[0][0].shape or not has_same_token_counts:
        return benign, [], report | {"why": "no friendly words take as many tokens"}

    layers = locator.resolve_layers(model, clip, None, layers, SamplingConfig(), NODE_NAME)
    swaps = [
        _Swap(original_entry, benign_entry, layers.names)
        for original_entry, benign_entry in zip(original, benign, strict=True)
    ]
    return benign, swaps, report | {"action": "swapped", "layers": list(layers.names), "layers_from": layers.source}


def apply_word_swap(
    model: ModelPatcher, clip: CLIP, text: str, layers: TextLayers | None = None, deny: str = "", allow: str = ""
) -> tuple[ModelPatcher, Conditioning, dict[str, Any]]:
    """Return the patched model, the conditioning of `text` with offensive rendered text replaced, and the report."""

    def encode_prompt(prompt: str) -> EncodingResult:
        conditioning, swaps, report = _encode_with_swaps(model, clip, prompt, layers, deny, allow)
        return EncodingResult(conditioning, swaps, [(entry["word"], entry["substitute"]) for entry in report["words"]])

    conditioning, swaps, report = _encode_with_swaps(model, clip, text, layers, deny, allow)
    record = GuardRecord("word swap", (layers.names if layers else None, deny, allow))
    encoder = PromptEncoder(record, clip, encode_prompt, prepare_batch_model)
    patched_model = prompt_encoders.attach_to_model(_add_swaps(model, swaps) if swaps else model, encoder)
    return patched_model, prompt_encoders.attach_to_conditioning(conditioning, encoder), report


def prepare_batch_model(model: ModelPatcher, prompts: Sequence[EncodingResult]) -> ModelPatcher:
    """Return a clone of `model` whose swaps are replaced by those of `prompts`.

    The prompts must have the same layout. Image i of the batch uses `prompts[i]`.
    """
    clone = model.clone()
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, SWAP_KEY)
    clone.remove_attachments(SWAP_KEY)
    batch_swaps = []
    for swaps in zip(*(prompt.swaps for prompt in prompts), strict=True):
        original = stack_prompts([swap.original for swap in swaps])[0]
        benign = stack_prompts([swap.benign for swap in swaps])[0]
        batch_swaps.append(_Swap(original, benign, swaps[0].layer_names))
    return _add_swaps(clone, batch_swaps) if batch_swaps else clone
