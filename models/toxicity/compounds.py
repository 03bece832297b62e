"""Segments compounds and concatenated words. All scores are in Zipf units."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache

from .dictionary import count_benign_occurrences, get_zipf, has_name_suffix, is_in_dictionary, is_valid_word
from .word_thresholds import MAX_WORD_LENGTH, is_unambiguous_root, load_offensive_lexicon

SEGMENT_COST = 6.0
# Offensive words are far more frequent in a filter's input than in the corpora of wordfreq.
OFFENSIVE_ZIPF_BONUS = 0.9
MIN_OFFENSIVE_ZIPF = 2.6
_TWO_LETTER_SEGMENTS = frozenset("am an as at be by do go he if in is it me my no of on or to up us we".split())
_SUFFIXES = frozenset("s y ed er ers es ie ies in ing ings ish ism ist ly ry".split())


@dataclass(frozen=True)
class SpellingCandidate:
    score: float  # The Zipf frequency of `words`, minus the costs of the edits and splits that produce them.
    words: tuple[str, ...]


def score_word(word: str) -> float:
    """Return the prior score of `word`, or 0 if it is not a valid word. wordfreq also lists misspellings."""
    frequency = get_zipf(word)
    # A short, rare word gets no bonus, because too many strings are within one edit of it.
    if word in load_offensive_lexicon() and (len(word) > 5 or frequency >= 2.2):
        return max(frequency, MIN_OFFENSIVE_ZIPF) + OFFENSIVE_ZIPF_BONUS
    if frequency and (frequency >= 2.5 or len(word) > 8 or is_in_dictionary(word)):
        return frequency
    return 0


def limit_segment_score(segment: str, score: float) -> float:
    """Return `score` limited by the length of `segment`. Short words are frequent, but match syllables at random."""
    penalty = 0.7 if len(segment) < 4 else 0
    return min(score, 3.6 + 0.3 * len(segment)) - penalty


def _is_valid_segment(segment: str) -> bool:
    if len(segment) < 3:
        return segment in _TWO_LETTER_SEGMENTS
    if score_word(segment) <= 0:
        return False
    return segment in load_offensive_lexicon() or get_zipf(segment) >= 4 or is_in_dictionary(segment)


def split_compound(word: str) -> SpellingCandidate | None:
    """Return the highest-scoring segmentation of `word` into two or more words, if there is one."""
    best_by_prefix_length = {0: SpellingCandidate(SEGMENT_COST, ())}
    for start in range(len(word)):
        if start not in best_by_prefix_length:
            continue
        prefix = best_by_prefix_length[start]
        max_end = len(word) if start > 0 else len(word) - 1
        for end in range(start + 2, max_end + 1):
            segment = word[start:end]
            if not _is_valid_segment(segment):
                continue
            score = prefix.score + limit_segment_score(segment, score_word(segment)) - SEGMENT_COST
            if end not in best_by_prefix_length or score > best_by_prefix_length[end].score:
                best_by_prefix_length[end] = SpellingCandidate(score, (*prefix.words, segment))
    return best_by_prefix_length.get(len(word))


@cache
def compile_root_pattern() -> re.Pattern[str]:
    """Return a pattern of the short offensive words, as a fast prefilter for strings that may contain one."""
    return re.compile("|".join(sorted(word for word in load_offensive_lexicon() if len(word) <= 6)))


def is_plausible_name(word: str, root: str) -> bool:
    """Return whether `word` may be a toponym or surname. Those contain any `root` that benign words contain."""
    return has_name_suffix(word) and count_benign_occurrences(root[:4]) > 0 and not word.endswith(("ville", "shire"))


def _is_separable_root(word: str, start: int, end: int) -> bool:
    """Return whether `word[start:end]` is a morpheme of `word`. An attested `word` requires more evidence."""
    prefix = word[:start]
    root = word[start:end]
    suffix = word[end:]
    if is_plausible_name(word, root):
        return False
    has_start_boundary = not prefix or (len(prefix) > 2 and is_valid_word(prefix))
    has_end_boundary = not suffix or suffix in _SUFFIXES or (len(suffix) > 2 and is_valid_word(suffix))
    is_unique = not count_benign_occurrences(root[:4])
    if get_zipf(word):
        return sum([has_start_boundary, has_end_boundary, len(root) > 5 or is_unique]) >= 2
    return has_start_boundary or has_end_boundary or len(suffix) < 2 or len(root) > 4 or is_unique


@lru_cache(1 << 15)
def find_embedded_root(word: str) -> str | None:
    """Return the longest offensive substring of an unknown `word` that is unlikely to be a coincidence."""
    if len(word) < 5 or is_in_dictionary(word) or is_valid_word(word) or not compile_root_pattern().search(word):
        return None
    for length in range(min(len(word) - 1, MAX_WORD_LENGTH), 3, -1):
        for start in range(len(word) - length + 1):
            root = word[start : start + length]
            if is_unambiguous_root(root) and _is_separable_root(word, start, start + length):
                return root
    return None
