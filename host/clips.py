"""Validation, a result cache and token helpers for CLIP objects."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ..models.text_tokens import Token
from . import families
from .conditioning import Cond

T = TypeVar("T")
Tokens = dict[str, Any]  # Token rows by encoder key, and any other value that a tokenizer passes to its model.

MAX_CACHED_RESULTS = 8  # For each CLIP.
PROBE_TEXTS = ("cat", "dog")  # Their tokens have no common prefix or suffix.
UNSTEERED_ATTRIBUTE = "safeguard_unsteered"  # The attribute of a steered `cond_stage_model` that holds the original.

_cached_results: WeakKeyDictionary[CLIP, dict[Hashable, Any]] = WeakKeyDictionary()


def require_clip(clip: CLIP | None, node_name: str = "Safeguard CASG") -> None:
    if clip is None:
        raise ValueError(f"{node_name} got no clip. If the checkpoint has no text encoder, load one with Load CLIP.")


def is_steered(clip: CLIP) -> bool:
    return UNSTEERED_ATTRIBUTE in vars(clip.cond_stage_model)


def get_unsteered_clip(clip: CLIP) -> CLIP:
    """Return a shallow copy of `clip` without CAT's steering, for texts whose harmful meaning must be preserved."""
    clip_copy = copy.copy(clip)
    clip_copy.cond_stage_model = vars(clip.cond_stage_model).get(UNSTEERED_ATTRIBUTE, clip.cond_stage_model)
    return clip_copy


def get_or_compute(clip: CLIP, key: Hashable, compute: Callable[[], T]) -> T:
    """Return `compute()` from an LRU cache that lives as long as `clip`, so that a new seed or prompt can reuse it.

    The cache key includes the patches, the output layer and the tokenizer options of `clip`.
    """
    results = _cached_results.setdefault(clip, {})
    full_key = (key, clip.patcher.patches_uuid, repr(clip.layer_idx), repr(clip.tokenizer_options))
    results[full_key] = results.pop(full_key) if full_key in results else compute()
    if len(results) > MAX_CACHED_RESULTS:
        del results[next(iter(results))]
    return results[full_key]


def get_token_rows(tokens: Tokens) -> dict[str, list[list[Any]]]:
    """Return the entries of a tokenizer result that hold rows of (token, weight) tuples.

    Qwen-Image 2.1's tokenizer, for example, also returns `keep_vision: False`.
    """

    def is_token_row(row: Any) -> bool:
        return isinstance(row, list) and all(isinstance(token, tuple) for token in row[:1])

    return {key: rows for key, rows in tokens.items() if isinstance(rows, list) and rows and is_token_row(rows[0])}


def get_row_lengths(tokens: Tokens) -> tuple[int, ...]:
    """Return the length of every token row, including padding."""
    return tuple(len(row) for rows in get_token_rows(tokens).values() for row in rows)


def _count_common_prefix(first: Sequence[Token], second: Sequence[Token]) -> int:
    """Return the length of the common prefix. It ends where one row has an embedding and the other a token id."""
    length = 0
    for first_token, second_token in zip(first, second, strict=False):
        if type(first_token) is not type(second_token) or first_token != second_token:
            break
        length += 1
    return length


def _count_common_suffix(first: Sequence[Token], second: Sequence[Token]) -> int:
    return _count_common_prefix(first[::-1], second[::-1])


@dataclass(frozen=True)
class TokenTemplate:
    """The tokens that a tokenizer puts around any text: start and end tokens, or a chat template."""

    prefix: list[Token]
    suffix: list[Token]

    @classmethod
    def from_probe_rows(cls, first_row: list[Token], second_row: list[Token]) -> "TokenTemplate":
        """Infer the template from the unpadded rows of the two `PROBE_TEXTS`."""
        prefix_stop = _count_common_prefix(first_row, second_row)
        suffix_start = len(first_row) - _count_common_suffix(first_row, second_row)
        return cls(first_row[:prefix_stop], first_row[suffix_start:])

    def find_text_span(self, row: list[Token]) -> range:
        """Return the indices of the text's tokens in the unpadded `row`."""
        return range(_count_common_prefix(self.prefix, row), len(row) - _count_common_suffix(self.suffix, row))

    def wrap_tokens(self, tokens: list[Token]) -> list[Token]:
        return [*self.prefix, *tokens, *self.suffix]


def count_tokens(clip: CLIP, text: str) -> tuple[int, ...]:
    """Return the token count of `text` for each encoder, excluding padding."""
    rows_by_encoder = get_token_rows(clip.tokenize(text, return_word_ids=True))
    # Padding has the word id 0. Some tokenizers give no word id for the other tokens.
    return tuple(sum(token[2:] != (0,) for row in rows for token in row) for rows in rows_by_encoder.values())


def check_embedding_width(model: ModelPatcher, encoded: Cond) -> None:
    """Raise `ValueError` if the denoiser is known to expect another embedding width than `encoded["cond"]` has."""
    expected_width = families.get_text_width(model.model)
    actual_width = encoded["cond"].shape[-1]
    if expected_width not in (None, actual_width):
        raise ValueError(
            f"This clip does not fit this {type(model.model.model_config).__name__} model: its embeddings have width "
            f"{actual_width}, and the model expects {expected_width}. Connect the model's own text encoder, and check "
            "the type in Load CLIP."
        )


def check_clip(model: ModelPatcher, clip: CLIP) -> None:
    """Call `check_embedding_width` on an empty prompt."""
    check_embedding_width(model, clip.encode_from_tokens(clip.tokenize(""), return_dict=True))
