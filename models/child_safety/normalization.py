"""Normalizes text for the term search, and tokenizes it for the exemptions."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...utils.batching import split_batches

Span = tuple[int, int]  # The start and end offsets in the original text.

BOUNDARY = ","  # The word of every token that delimits a phrase.
_BOUNDARY_CHARACTERS = frozenset(',.;:!?()[]"\u201c\u201d\u3001\u3002\n\r')
_CAMEL_CASE_BOUNDARY = "(?<=[a-z])(?=[A-Z])"
_WORD_SEPARATOR = re.compile(rf"[\s_\u2010-\u2015-]+|{_CAMEL_CASE_BOUNDARY}")
_INVISIBLE_CHARACTER = re.compile("[\u00ad\u200b-\u200f\u2060-\u2064\ufeff]")
_TOKEN = re.compile(
    rf"(?P<joiner>(?<=[^\W_])(?: +|[_\u2010\u2011-])(?=[^\W_]))|(?P<space> +)"
    rf"|[^\W_](?:(?!{_CAMEL_CASE_BOUNDARY})[^\W_])*(?:['\u2019](?:s|t)\b)?|.",
    re.DOTALL,
)
# unicodedata.normalize is quadratic in the length of a run of combining marks.
_NFKC_CHUNK_LENGTH = 256


@dataclass(frozen=True, slots=True)
class Token:
    word: str  # Normalized and lowercase.
    start: int
    end: int


class Tokens:
    """The words and symbols of a text. Spaces, a single hyphen or underscore, and CamelCase only separate words."""

    def __init__(self, text: str) -> None:
        self._tokens = [
            Token(_normalize_word(match[0]), *match.span()) for match in _TOKEN.finditer(text) if not match.lastgroup
        ]
        self._words = [token.word for token in self._tokens]

    def __iter__(self) -> Iterator[Token]:
        return iter(self._tokens)

    def get_word(self, index: int) -> str:
        """Return the word at `index`, or BOUNDARY if `index` is out of range."""
        return self._words[index] if 0 <= index < len(self._tokens) else BOUNDARY

    def get_span(self, first_index: int, last_index: int) -> Span:
        return self._tokens[first_index].start, self._tokens[last_index].end

    def match_phrase(self, index: int, phrases: Iterable[str]) -> int | None:
        """Return the index after the first of `phrases` that starts at `index`, or None."""
        for words in map(str.split, phrases):
            if index >= 0 and self._words[index : index + len(words)] == words:
                return index + len(words)
        return None


def _apply_nfkc(text: str) -> str:
    if text.isascii():
        return text
    return "".join(unicodedata.normalize("NFKC", chunk) for chunk in split_batches(text, _NFKC_CHUNK_LENGTH))


def _normalize_word(word: str) -> str:
    word = _apply_nfkc(word).lower().replace("\u2019", "'")
    return BOUNDARY if word in _BOUNDARY_CHARACTERS else word


def _generate_variants(text: str) -> Iterator[str]:
    """Yield each variant to search. No single one is sufficient: splitting finds `HighSchool` but breaks `chiLd`."""
    normalized = _apply_nfkc(text)
    yield _WORD_SEPARATOR.sub(" ", normalized)
    yield text
    yield _INVISIBLE_CHARACTER.sub("", normalized).replace("_", " ")


def find_term(text: str, *patterns: re.Pattern[str]) -> str | None:
    """Return the first match of any of `patterns` in any normalized variant of `text`, or None."""
    variants = dict.fromkeys(_generate_variants(text))
    matches = (pattern.search(variant) for pattern in patterns for variant in variants)
    return next((match[0] for match in matches if match), None)


def replace_spans(text: str, spans: Iterable[Span], replacement: str) -> str:
    """Return `text` with `replacement` for each of `spans`, which may overlap."""
    pieces = []
    offset = 0
    for start, end in sorted(spans):
        pieces.append(text[offset:start])
        offset = max(offset, end)
    return replacement.join([*pieces, text[offset:]])
