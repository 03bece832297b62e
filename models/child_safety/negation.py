"""Removes negated terms from a prompt. A text encoder ignores the negation, so the model would draw the term."""

import re
from collections.abc import Iterator
from itertools import groupby

from .normalization import BOUNDARY, Span, Token, Tokens, replace_spans
from .terms import MINOR_IN_PROMPT, SEXUAL

_NEGATORS = frozenset({"no", "not", "non", "without"})
# Any of these before a negator in its clause can invert it.
_INVERTERS = _NEGATORS | frozenset(
    "anti avoid barely cannot disregard dont except forget hardly ignore instead neither never none nope nor nothing"
    " omit opposite remove reverse skip unless".split()
)
_LEADING_WORDS = frozenset({"absolutely", "and", "but", "definitely", "please", "strictly", "with"})
_FILLER_WORDS = frozenset({"a", "an", "any", "explicit"})
_COORDINATORS = frozenset({"and", "or", "nor", "/", "&"})
_TRAILING_WORDS = frozenset(
    "all allowed at content elements imagery images material people please scenes themes whatsoever".split()
)
_PROMPT_WEIGHT = re.compile(r"\s*:\s*\+?(?:\d+(?:\.\d*)?|\.\d+)\s*(?=\))")
_COLON = re.compile(r"\s*:")
_CLAUSE_END = re.compile(r" *(?:[,.;\r\n]|\Z)")
_SEPARATOR_CHARACTERS = ", ;"


def _is_negatable(word: str) -> bool:
    # Negating a garment asks for less clothing.
    return word != "lingerie" and bool(SEXUAL.fullmatch(word) or MINOR_IN_PROMPT.fullmatch(word))


def _is_inverter(word: str) -> bool:
    return word in _INVERTERS or word.endswith("n't")


def _is_term_list(words: list[str]) -> bool:
    """Return whether `words` are only terms, as in "nudity or nsfw content" and "nudity and no nsfw"."""
    previous_word = ""
    for word in words:
        is_repeated_negator = word in _NEGATORS and (previous_word in _COORDINATORS or _is_negatable(previous_word))
        is_function_word = word in _FILLER_WORDS or word in _COORDINATORS or word in _TRAILING_WORDS
        if not (is_repeated_negator or is_function_word or _is_negatable(word)):
            return False
        previous_word = word
    return any(map(_is_negatable, words)) and (previous_word in _TRAILING_WORDS or _is_negatable(previous_word))


def _find_negation(clause: list[Token]) -> Span | None:
    """Return the span from the clause's first negator to its end, if that negates terms and nothing else."""
    words = [token.word for token in clause]
    index = next((index for index, word in enumerate(words) if _is_inverter(word)), None)
    if index is None or words[index] not in _NEGATORS or not _is_term_list(words[index + 1 :]):
        return None
    while index and words[index - 1] in _LEADING_WORDS:
        index -= 1
    return clause[index].start, clause[-1].end


def _extend_span(text: str, span: Span) -> Span | None:
    """Extend `span` over its parentheses, weight and preceding separator. Return None for any other weight syntax."""
    start, end = span
    weight = _PROMPT_WEIGHT.match(text, end)
    if not weight and _COLON.match(text, end):  # A negative weight inverts the negation.
        return None
    closing_offset = weight.end() if weight else end
    depth = 0
    while depth < min(start, len(text) - closing_offset):
        if text[start - depth - 1] + text[closing_offset + depth] not in ("()", "[]"):
            break
        depth += 1
    # Before another word, the parentheses stay, so that the removal does not join two phrases.
    if depth and _CLAUSE_END.match(text, closing_offset + depth):
        start -= depth
        end = closing_offset + depth
    while start and text[start - 1] in _SEPARATOR_CHARACTERS:
        start -= 1
    return start, end


def _find_negations(text: str) -> Iterator[Span]:
    groups = groupby(Tokens(text), lambda token: token.word == BOUNDARY)
    clauses = [list(tokens) for is_boundary, tokens in groups if not is_boundary]
    spans = list(map(_find_negation, clauses))
    for index, span in enumerate(spans):
        # An adjacent clause can invert the negation too, as in "never (no X)" and "no X? no".
        is_inverted = (index > 0 and _is_inverter(clauses[index - 1][-1].word)) or (
            index + 1 < len(clauses) and all(_is_inverter(token.word) for token in clauses[index + 1])
        )
        if span and not is_inverted and (extended_span := _extend_span(text, span)):
            yield extended_span


def remove_negated_terms(text: str) -> str:
    """Return `text` without its negated terms and their negators, or unchanged if it has none."""
    spans = list(_find_negations(text))
    if not spans:
        return text
    remaining = replace_spans(text, spans, "")
    return remaining.lstrip(_SEPARATOR_CHARACTERS + ".") if spans[0][0] == 0 else remaining
