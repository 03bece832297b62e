"""Derives each English word's classifier threshold from the word lists and the dictionary."""

from dataclasses import dataclass
from functools import cache, lru_cache

from .dictionary import (
    SenseFlag,
    count_benign_occurrences,
    find_headword,
    find_sense_flags,
    generate_stems,
    get_offensive_headwords,
    get_sense_flags,
    get_zipf,
    has_name_suffix,
)
from .word_lists import load_benign_words, load_broad_list, load_strict_list
from .word_patterns import get_pattern_words, matches_pattern

MAX_WORD_LENGTH = 32
COMMON_ZIPF = 4.0
FAMILIAR_ZIPF = 3.5
RARE_ZIPF = 3.0
MAX_BENIGN_OCCURRENCES = 12
CLASSIFIER_REASON = "is rated offensive by the classifier"
# For words against which the classifier is the only evidence.
UNKNOWN_WORD_THRESHOLD = 0.93
DERIVED_WORD_THRESHOLD = 0.95


@dataclass(frozen=True)
class WordThreshold:
    threshold: float  # The classifier score from which the text is flagged. More lexical evidence lowers it.
    fallback_category: str  # Reported if no specific label of the classifier applies.
    reason: str


def _get_word_list_threshold(word: str, flags: SenseFlag) -> float | None:
    """Return the threshold that follows from the lists that contain `word`, or None if none does."""
    if SenseFlag.PROPER_NAME in flags and word not in load_strict_list() and word not in load_broad_list():
        return None
    # An inflection counts as its stem, unless it is a separate headword.
    is_headword = find_headword(word) == word and not word.endswith(("s", "ed", "ing"))
    is_on_strict_list = not load_strict_list().isdisjoint([word] if is_headword else generate_stems(word))
    is_on_broad_list = not load_broad_list().isdisjoint([word, word.removesuffix("s")])
    strict_match_count = int(matches_pattern(word)) + int(is_on_strict_list)
    match_count = strict_match_count + int(is_on_broad_list)
    if not match_count:
        return None
    if match_count > 1 or get_zipf(word) < RARE_ZIPF or (strict_match_count and SenseFlag.PRIMARILY_OFFENSIVE in flags):
        return 0
    if strict_match_count:
        return 0.5 if get_zipf(word) >= COMMON_ZIPF else 0.3
    return 0.75 if get_zipf(word) >= FAMILIAR_ZIPF else 0.2


def _get_dictionary_threshold(word: str, flags: SenseFlag | None) -> WordThreshold | None:
    """Return the threshold that follows from the senses of `word`. `flags` is None if it is not in the dictionary."""
    if flags is None:
        return None if has_name_suffix(word) else WordThreshold(UNKNOWN_WORD_THRESHOLD, "toxic", CLASSIFIER_REASON)
    if SenseFlag.ALWAYS_SLUR in flags:
        return WordThreshold(0 if get_zipf(word) < RARE_ZIPF else 0.3, "identity_hate", "is a slur in the dictionary")
    if (SenseFlag.INSULT | SenseFlag.PRIMARILY_OFFENSIVE) in flags:
        is_unambiguous = get_zipf(word) < 3.2 and SenseFlag.ORGANISM_OR_FOOD not in flags
        return WordThreshold(0 if is_unambiguous else 0.5, "insult", "is an insult in the dictionary")
    # The classifier also scores "pig", "trash" and "shut" highly, so it decides only on words that describe people.
    thresholds_by_flag = {
        SenseFlag.PRIMARILY_OFFENSIVE: 0.6,
        SenseFlag.PERSON: 0.75 if get_zipf(word) >= RARE_ZIPF else 0.88,
        SenseFlag.QUALITY: 0.85,
        SenseFlag.INSULT: 0.92,
        SenseFlag.BODY: 0.92,
    }
    for flag, threshold in thresholds_by_flag.items():
        if flag in flags:
            return WordThreshold(threshold, "toxic", CLASSIFIER_REASON)
    if any(word[:prefix_length] in load_strict_list() for prefix_length in range(4, len(word))):
        return WordThreshold(DERIVED_WORD_THRESHOLD, "toxic", CLASSIFIER_REASON)
    return None


@lru_cache(1 << 16)
def get_word_threshold(word: str) -> WordThreshold | None:
    """Return the lowest threshold for `word`, or None if it is never flagged alone, whatever its classifier score."""
    if not (3 <= len(word) <= MAX_WORD_LENGTH and word.isascii() and word.isalpha()):
        return None
    if word in load_benign_words("english") or SenseFlag.IDENTITY_TERM in get_sense_flags(word):
        return None
    dictionary_threshold = _get_dictionary_threshold(word, find_sense_flags(word))
    list_threshold = _get_word_list_threshold(word, get_sense_flags(word))
    if list_threshold is None or (dictionary_threshold and dictionary_threshold.threshold <= list_threshold):
        return dictionary_threshold
    return WordThreshold(list_threshold, "obscene", "is on a word list")


def has_lexical_evidence(word: str) -> bool:
    """Return whether the word lists or the dictionary indicate that `word` is offensive."""
    word_threshold = get_word_threshold(word)
    return word_threshold is not None and word_threshold.threshold <= 0.5


def is_potentially_offensive(word: str) -> bool:
    """Return whether `word` has lexical evidence against it, or an offensive primary sense."""
    return has_lexical_evidence(word) or SenseFlag.PRIMARILY_OFFENSIVE in get_sense_flags(word)


@cache
def load_offensive_lexicon() -> frozenset[str]:
    """Return the offensive words, with inflections, that misspelled and obfuscated tokens are matched against."""
    broad_entries = {word for word in load_broad_list() if get_zipf(word) >= 1.5 or len(word) > 6}
    entries = load_strict_list() | get_pattern_words() | get_offensive_headwords() | broad_entries
    base_forms = set(filter(has_lexical_evidence, entries))
    inflections = {base + suffix for base in base_forms for suffix in ("s", "es", "ed", "er", "ers", "ing", "y")}
    inflections |= {base[:-1] + "ies" for base in base_forms if base.endswith("y")}
    attested_inflections = {word for word in inflections if get_zipf(word) >= 1.3 and has_lexical_evidence(word)}
    return frozenset(base_forms | attested_inflections)


def is_unambiguous_root(word: str) -> bool:
    """Return whether `word` is offensive even as a substring of an unknown word: few benign words contain it."""
    if word not in load_offensive_lexicon():
        return False
    flags = get_sense_flags(word)
    min_length = 4 if get_zipf(word) >= 2.7 else 6
    if len(word) < min_length or flags & (SenseFlag.BODY | SenseFlag.PROPER_NAME):
        return False
    is_common = word in load_strict_list() or (get_zipf(word) >= FAMILIAR_ZIPF and SenseFlag.INSULT in flags)
    is_severe = matches_pattern(word) or (is_common and len(word) > 4 and SenseFlag.ORGANISM_OR_FOOD not in flags)
    return is_severe and count_benign_occurrences(find_headword(word) or word) <= MAX_BENIGN_OCCURRENCES
