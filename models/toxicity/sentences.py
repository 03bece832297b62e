"""Builds classifier inputs from windows of a sentence, to detect abuse that contains no offensive word."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from .candidates import MIN_PROSE_SPELLING_SCORE, ToxicityCandidate
from .context import TARGET_PRONOUNS
from .dictionary import SenseFlag, get_sense_flags, get_zipf, is_in_dictionary
from .languages import get_max_foreign_zipf
from .spelling import correct_spelling
from .tokens import Token
from .word_thresholds import WordThreshold

# The `ToxicSpan.reason` of a run of words, as opposed to a single word or a listed phrase.
SENTENCE_REASON = "rated abusive by the classifier"
# In tokens. A long input dilutes the score of one abusive clause.
WINDOW_SIZE = 18
WINDOW_STRIDE = 10
# The classifier overrates any phrase with a word such as "trash" or "die", so only a target lowers the threshold.
SENTENCE_THRESHOLD = 0.9
PHRASE_THRESHOLD = 0.94
# "Your" is excluded, because the classifier overrates notices such as "mind your head".
PRONOUN_THRESHOLDS = {pronoun: 0.55 if pronoun.startswith("you") else 0.7 for pronoun in TARGET_PRONOUNS - {"your"}}
IDENTITY_THRESHOLD = 0.93
_EXCLUSION_PHRASE = re.compile(
    r"\bno people( allowed)?$|\bpeople (are )?(go (home|back|away)|(get|keep|stay) out|out$|not (welcome|allowed))"
)
_PLACEHOLDER_WORDS = ("people", "person", "this")


def iter_windows(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """Yield overlapping windows of `tokens` that do not cross a sentence boundary."""
    for _, group in groupby(tokens, lambda token: token.sentence_index):
        sentence = list(group)
        for start in range(0, max(len(sentence) - WINDOW_SIZE + WINDOW_STRIDE, 1), WINDOW_STRIDE):
            yield sentence[start : start + WINDOW_SIZE]


def _is_identity_term(word: str) -> bool:
    return SenseFlag.IDENTITY_TERM in get_sense_flags(word)


def _is_content_word(word: str) -> bool:
    return len(word) > 1 and not (_is_identity_term(word) or word in TARGET_PRONOUNS or word in _PLACEHOLDER_WORDS)


def _normalize_token(token: str) -> str:
    """Return the text that represents `token` in a classifier input, which is empty for a number or a non-word."""
    if get_zipf(token) >= 2.5 or is_in_dictionary(token) or not token.isascii():
        return "" if token.isdigit() else token
    spelling = correct_spelling(token)
    if spelling.score >= MIN_PROSE_SPELLING_SCORE:
        return " ".join(spelling.words)
    return token if get_max_foreign_zipf(token) else ""


def _get_sentence_threshold(words: Sequence[str]) -> float:
    base_threshold = SENTENCE_THRESHOLD if len(words) > 3 else PHRASE_THRESHOLD
    return min(base_threshold, *(PRONOUN_THRESHOLDS.get(word, 1) for word in words))


def _build_identity_inputs(words: Sequence[str]) -> dict[str, float]:
    """Return the thresholds by classifier input for `words` that contain an identity term.

    The classifier overrates any mention of a group, so it also scores the text with that term replaced.
    """
    neutral_words = ("people" if _is_identity_term(word) else word for word in words)
    neutral_text = " ".join(word for word, _ in groupby(neutral_words))
    thresholds = {
        " ".join(words): 0.6 if _EXCLUSION_PHRASE.search(neutral_text) else IDENTITY_THRESHOLD,
        neutral_text: min(_get_sentence_threshold(words), 0.8),
    }
    if "people are " in neutral_text:
        thresholds["you are " + neutral_text.partition("people are ")[2]] = 0.8
    return thresholds


def build_sentence_candidates(window: Sequence[Token], exempt_tokens: set[Token]) -> list[ToxicityCandidate]:
    """Return the candidates for `window`, with `exempt_tokens` replaced by a placeholder. Garbled text has none."""
    words = []
    for token in window:
        words += ["this"] if token in exempt_tokens else _normalize_token(token.text).split()
    is_garbled = len(words) < 0.6 * sum(not token.text.isdigit() for token in window)
    if is_garbled or not any(map(_is_content_word, words)) or (len(words) < 2 and words[0].isascii()):
        return []
    if any(map(_is_identity_term, words)):
        thresholds = _build_identity_inputs(words)
    else:
        thresholds = {" ".join(words): _get_sentence_threshold(words)}
    return [
        ToxicityCandidate(window[0].start, window[-1].end, text, WordThreshold(threshold, "toxic", SENTENCE_REASON))
        for text, threshold in thresholds.items()
    ]
