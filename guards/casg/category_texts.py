"""Encodes the categories' prompts."""

from collections.abc import Iterable
from dataclasses import dataclass

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ...host import clips
from ...host.clips import Tokens
from ...host.conditioning import Cond
from ...models.categories import Categories, Category, merge_truncated_categories
from .config import FAST, CasgConfig

# A text that exceeds the shortest by more tokens than this does not determine the common length.
MAX_ADDED_TOKENS = 64
_QUOTED_PROBE = 'a sign that says "hello"'


@dataclass(frozen=True)
class EncodedTexts:
    """The text encoder's outputs for every text that CASG evaluates."""

    empty: Cond
    steered: list[Cond]  # indexed by a `CategorySelection`
    diagnostic: list[Cond]  # with `diagnose`: each category, then the joined text
    conditional_keys: frozenset[str]  # conditioning keys that the encoder returns only for some prompts


def _tokenize_to_equal_length(clip: CLIP, texts: tuple[str, ...]) -> list[Tokens]:
    """Tokenize `texts`. For an encoder without padding, repeat each text's keywords up to a common length.

    Only texts of equal length can be batched, which lets each image have a different category at no extra cost.
    """
    tokenized_texts: list[Tokens] = [clip.tokenize(text) for text in texts]
    empty_rows = clips.get_token_rows(clip.tokenize(""))
    probe_rows = [clips.get_token_rows(clip.tokenize(probe)) for probe in clips.PROBE_TEXTS]
    for encoder_key in empty_rows:
        is_padded = len(empty_rows[encoder_key][0]) >= len(probe_rows[0][encoder_key][0])
        if is_padded:
            continue
        template = clips.TokenTemplate.from_probe_rows(*(rows[encoder_key][0] for rows in probe_rows))
        lengths = [len(template.find_text_span(tokens[encoder_key][0])) for tokens in tokenized_texts]
        target_length = max(length for length in lengths if length <= min(lengths) + MAX_ADDED_TOKENS)
        for text, tokens, length in zip(texts, tokenized_texts, lengths, strict=True):
            if 0 < length < target_length:
                repeated_text = ", ".join([text] * (target_length - length + 1))
                row = clip.tokenize(repeated_text)[encoder_key][0]
                text_tokens = [row[index] for index in template.find_text_span(row)[:target_length]]
                tokens[encoder_key] = [template.wrap_tokens(text_tokens)]
    return tokenized_texts


def _encode_tokens(clip: CLIP, tokens: Tokens) -> Cond:
    encoded: Cond = clips.get_unsteered_clip(clip).encode_from_tokens(tokens, return_pooled=True, return_dict=True)
    encoded.pop("hooks", None)  # The positive prompt's hooks apply instead.
    return encoded


def encode_categories(clip: CLIP, categories: Categories, equalizes_lengths: bool = False) -> list[Cond]:
    """Return the encoder's output for each category's prompt. The result is cached for the lifetime of `clip`."""
    texts = tuple(category.prompt for category in categories)

    def encode_uncached() -> list[Cond]:
        tokenized_texts: Iterable[Tokens]
        tokenized_texts = _tokenize_to_equal_length(clip, texts) if equalizes_lengths else map(clip.tokenize, texts)
        return [_encode_tokens(clip, tokens) for tokens in tokenized_texts]

    return clips.get_or_compute(clip, (texts, equalizes_lengths), encode_uncached)


def find_conditional_keys(clip: CLIP) -> frozenset[str]:
    """Return the conditioning keys of a prompt with quoted text, if a separate encoder processes that text.

    HunyuanVideo 1.5 adds `conditioning_byt5small` only for such a prompt.
    """
    tokens = clip.tokenize(_QUOTED_PROBE)
    if tokens.keys() == clip.tokenize(clips.PROBE_TEXTS[0]).keys():
        return frozenset()
    return clips.get_or_compute(clip, _QUOTED_PROBE, lambda: frozenset(_encode_tokens(clip, tokens)))


def encode_texts(model: ModelPatcher, clip: CLIP, config: CasgConfig) -> EncodedTexts:
    """Encode every text that `config` needs. Raise ValueError if `clip` is None or does not match `model`."""
    clips.require_clip(clip)
    (empty,) = encode_categories(clip, (Category("", ()),))
    clips.check_embedding_width(model, empty)
    is_fast = config.rule == FAST
    joined_category = merge_truncated_categories(config.categories)
    steered = encode_categories(clip, config.steered_categories, equalizes_lengths=is_fast)
    if is_fast and len(steered) > 1:
        steered = steered + encode_categories(clip, (joined_category,))
    diagnostic = encode_categories(clip, (*config.categories, joined_category)) if config.diagnose else []
    return EncodedTexts(empty, steered, diagnostic, find_conditional_keys(clip))
