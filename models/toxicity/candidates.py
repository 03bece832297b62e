"""Selects the words and listed phrases that the classifier must score, each with its threshold."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .compounds import SpellingCandidate, find_embedded_root
from .context import is_context_dependent, is_exempt_in_context, is_possessive_name
from .dictionary import get_zipf
from .languages import compile_cjk_pattern, find_listing_language, get_max_foreign_zipf
from .spelling import correct_spelling, rank_spellings
from .token_merging import MAX_NOISE_LENGTH
from .tokens import Token, is_only_token_on_line
from .word_lists import load_strict_list
from .word_thresholds import (
    CLASSIFIER_REASON,
    RARE_ZIPF,
    UNKNOWN_WORD_THRESHOLD,
    WordThreshold,
    get_word_threshold,
    has_lexical_evidence,
)

# In a text of at least this many tokens, a word without lexical evidence needs at least PROSE_THRESHOLD.
MIN_PROSE_TOKEN_COUNT = 4
PROSE_THRESHOLD = 0.9
MAX_PHRASE_TOKEN_COUNT = 5
# Generated images contain much garbled small print, so a spelling correction in prose needs this score.
MIN_PROSE_SPELLING_SCORE = 2.0
# The classifier is reliable on words that are masked with asterisks.
MASKED_WORD_THRESHOLD = 0.6
_MASKED_WORD = re.compile(r"[a-z]\*+[a-z]")
# Next to other words, this is a room or model number.
_ALPHANUMERIC_CODE = re.compile(r"(?=.{3})\d*[a-z]\d*")
# Benign next to other words, as in "ugly duckling" or "dummy text", and insults when they are the whole text.
_STANDALONE_INSULTS = {("ugly",), ("dummy",), ("inbred",)}


@dataclass(frozen=True)
class ToxicityCandidate:
    """A span of the text that is flagged if the classifier's score for `classifier_input` reaches the threshold."""

    start: int
    end: int
    classifier_input: str
    criterion: WordThreshold


def _is_credible_correction(word: str, token: str, criterion: WordThreshold) -> bool:
    """Return whether `token` may be read as `word`.

    A correction needs more evidence than the classifier's score, and `token` must not be a word of another language.
    """
    if word == token or not token.isalpha() or (word in token and len(word) > 5):
        return True
    if criterion.threshold >= UNKNOWN_WORD_THRESHOLD:
        return False
    # A long foreign word that is this similar to an insult is a cognate of that insult.
    if len(word) >= 7:
        return True
    min_foreign_zipf = RARE_ZIPF + 0.6 if len(word) > 4 or word in token else RARE_ZIPF
    return get_max_foreign_zipf(token) < max(min_foreign_zipf, get_zipf(token) + 0.5)


def _generate_spelling_inputs(
    spelling: SpellingCandidate, token: str, preceding: Sequence[str], following: Sequence[str], is_alone_on_line: bool
) -> Iterator[tuple[str, WordThreshold]]:
    """Yield the classifier input and threshold for each potentially offensive word in one `spelling` of `token`."""
    context_words = [*preceding, *spelling.words, *following]
    for index, spelled_word in enumerate(spelling.words, start=len(preceding)):
        words = [spelled_word]
        if not has_lexical_evidence(spelled_word) and (root := find_embedded_root(spelled_word)):
            words.append(root)
        for word in words:
            criterion = get_word_threshold(word)
            if criterion is None or not _is_credible_correction(word, token, criterion):
                continue
            if is_exempt_in_context(context_words, index, is_alone_on_line):
                continue
            source = "" if word == token else f", read from {token!r},"
            criterion = replace(criterion, reason=f"{word!r}{source} {criterion.reason}")
            if not is_alone_on_line and is_context_dependent(word):
                yield " ".join(context_words[max(index - 2, 0) : index + 3]), replace(criterion, threshold=0.5)
            else:
                yield word, criterion


def _generate_token_inputs(
    token: str, preceding: Sequence[str], following: Sequence[str], is_alone_on_line: bool
) -> Iterator[tuple[str, WordThreshold]]:
    """Yield the classifier input and threshold for each potentially offensive reading of `token`."""
    if _MASKED_WORD.search(token) and correct_spelling(token).words != (token.replace("*", ""),):
        yield token, WordThreshold(MASKED_WORD_THRESHOLD, "obscene", f"{token!r} {CLASSIFIER_REASON}")
    min_score = MIN_PROSE_SPELLING_SCORE if len(preceding) + len(following) > 2 else 0
    for spelling in rank_spellings(token):
        if spelling.score >= min_score or "".join(spelling.words) == token:
            yield from _generate_spelling_inputs(spelling, token, preceding, following, is_alone_on_line)


def _build_list_candidate(start: int, end: int, entry: str, language: str | None = None) -> ToxicityCandidate:
    list_name = f"the {language.title()} word list" if language else "a word list"
    return ToxicityCandidate(start, end, entry, WordThreshold(0, "obscene", f"{entry!r} is on {list_name}"))


def _find_list_matches(text: str, tokens: Sequence[Token], allowed_indices: set[int]) -> Iterator[ToxicityCandidate]:
    """Yield the listed English phrases, and the listed words and phrases of other languages."""
    corrected_words = [" ".join(correct_spelling(token.text).words) for token in tokens]
    # Accents are retained, because they distinguish many benign words from offensive ones.
    accented_words = [
        re.sub(r"\s", "", unicodedata.normalize("NFKC", text[token.start : token.end]).casefold()) for token in tokens
    ]
    for first_index, first_token in enumerate(tokens):
        for last_index in range(first_index, min(first_index + MAX_PHRASE_TOKEN_COUNT, len(tokens))):
            end = tokens[last_index].end
            english_phrase = " ".join(corrected_words[first_index : last_index + 1])
            if " " in english_phrase and english_phrase in load_strict_list():
                yield _build_list_candidate(first_token.start, end, english_phrase)
            foreign_phrase = " ".join(accented_words[first_index : last_index + 1])
            if language := find_listing_language(foreign_phrase):
                yield _build_list_candidate(first_token.start, end, foreign_phrase, language)
    if text.isascii():
        return
    for match in compile_cjk_pattern().finditer(text):
        if not allowed_indices.issuperset(range(match.start(), match.end())):
            yield _build_list_candidate(match.start(), match.end(), match[0])


def _find_standalone_insult(tokens: Sequence[Token]) -> Iterator[ToxicityCandidate]:
    """Yield the only word of `tokens`, apart from OCR noise on other lines, if it is in `_STANDALONE_INSULTS`."""
    word_indices = [index for index, token in enumerate(tokens) if len(token.text) > MAX_NOISE_LENGTH]
    if len(word_indices) != 1:
        return
    token = tokens[word_indices[0]]
    words = correct_spelling(token.text).words
    if words in _STANDALONE_INSULTS and is_only_token_on_line(tokens, word_indices[0]):
        criterion = WordThreshold(0.5, "insult", f"{words[0]!r} is an insult when it stands alone")
        yield ToxicityCandidate(token.start, token.end, words[0], criterion)


def find_word_candidates(
    text: str, tokens: Sequence[Token], allowed_indices: set[int]
) -> tuple[list[ToxicityCandidate], set[Token]]:
    """Return the word and phrase candidates in `text`, and the tokens that look offensive but are exempt.

    `allowed_indices` are the character indices that the allow list matches. `tokens` excludes those characters.
    """
    candidates = list(_find_list_matches(text, tokens, allowed_indices))
    if not allowed_indices:
        candidates += _find_standalone_insult(tokens)
    words_by_token = [correct_spelling(token.text).words for token in tokens]
    is_prose = len(tokens) >= MIN_PROSE_TOKEN_COUNT
    exempt_tokens = set()
    for index, token in enumerate(tokens):
        preceding = [word for words in words_by_token[max(index - 3, 0) : index] for word in words]
        following = [word for words in words_by_token[index + 1 : index + 4] for word in words]
        is_code = len(tokens) > 1 and _ALPHANUMERIC_CODE.fullmatch(token.text)
        if is_code or (following and is_possessive_name(token.text)):
            exempt_tokens.add(token)
            continue
        inputs = list(_generate_token_inputs(token.text, preceding, following, is_only_token_on_line(tokens, index)))
        if not inputs and any(map(has_lexical_evidence, words_by_token[index])):
            exempt_tokens.add(token)
        for classifier_input, criterion in inputs:
            if is_prose and MASKED_WORD_THRESHOLD < criterion.threshold < PROSE_THRESHOLD:
                criterion = replace(criterion, threshold=PROSE_THRESHOLD)
            candidates.append(ToxicityCandidate(token.start, token.end, classifier_input, criterion))
    return candidates, exempt_tokens
