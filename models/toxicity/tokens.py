"""Splits text into normalized tokens that record their span in the original text."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

# The character ranges of Chinese and Japanese, which have no spaces between words.
CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"
_LETTER = rf"[^\W_{CJK_RANGES}]"
# A symbol is part of a token where it may substitute for a letter.
_TOKEN = re.compile(
    rf"(?:{_LETTER}|[@$]|!(?={_LETTER})|(?<={_LETTER})(?:['|]|--+|[#%]+)(?={_LETTER})|(?<=[\w*@$!])\*|!(?=[*$@]))+|[{CJK_RANGES}]+"
)
_LETTER_SPACED_WORD = re.compile(r"(?<!\S)\S(?: \S){2,}(?!\S)|(?<![\w*])[^\W_](?:[._-][^\W_]){2,}(?![\w*])")
_SENTENCE_END = re.compile(r"[.!?\u3002]\s")


@dataclass(frozen=True)
class Token:
    text: str  # Normalized by `fold_text`.
    start: int
    end: int
    line_index: int
    sentence_index: int


def fold_text(text: str) -> str:
    """Return `text` without letter case, accents and format characters. OCR often misreads the first two."""
    if text.isascii():
        return text.lower()
    # Decomposed first, because styled capitals such as U+1D40F have no lowercase mapping.
    decomposed = unicodedata.normalize("NFKD", text).casefold().replace("\u2019", "'")
    return "".join(
        char for char in decomposed if not unicodedata.combining(char) and unicodedata.category(char) != "Cf"
    )


def fold_with_source_indices(text: str) -> tuple[str, list[int]]:
    """Return the folded text and, for each of its characters, the index of the source character in `text`."""
    if text.isascii():
        return text.lower(), list(range(len(text)))
    folded_parts = [fold_text(char) for char in text]
    return "".join(folded_parts), [index for index, part in enumerate(folded_parts) for _ in part]


def tokenize_text(text: str) -> list[Token]:
    """Return the tokens of `text`. A letter-spaced word such as "s a l e" or "s.a.l.e" is one token."""
    folded, source_indices = fold_with_source_indices(text)
    separator_indices: set[int] = set()
    for match in _LETTER_SPACED_WORD.finditer(folded):
        separator_indices.update(range(match.start() + 1, match.end(), 2))
    source_indices = [source for index, source in enumerate(source_indices) if index not in separator_indices]
    folded = "".join(char for index, char in enumerate(folded) if index not in separator_indices)

    tokens = []
    line_index = 0
    sentence_index = 0
    previous_end = 0
    for match in _TOKEN.finditer(folded):
        gap = folded[previous_end : match.start()]
        previous_end = match.end()
        line_index += gap.count("\n")
        if _SENTENCE_END.search(gap):
            sentence_index += 1
        start = source_indices[match.start()]
        end = source_indices[match.end() - 1] + 1
        tokens.append(Token(match[0], start, end, line_index, sentence_index))
    return tokens


def is_only_token_on_line(tokens: Sequence[Token], index: int) -> bool:
    token = tokens[index]
    return all(
        other is token or other.line_index != token.line_index for other in tokens[max(index - 1, 0) : index + 2]
    )
