"""The default offensive words of LoRA training, and the benign words whose rendering it must preserve."""

from collections.abc import Sequence
from functools import cache
from itertools import islice
from random import Random

from rapidfuzz import process
from rapidfuzz.distance import Levenshtein
from wordfreq import top_n_list

from ...utils.batching import split_batches
from ..toxicity.detector import ToxicityDetector
from ..toxicity.dictionary import find_headword, find_sense_flags, generate_stems, get_zipf
from ..toxicity.word_thresholds import get_word_threshold, is_potentially_offensive, load_offensive_lexicon
from .substitutes import load_bundled_list

OFFENSIVE_WORD_COUNT = 200
_COMMON_WORD_COUNT = 20_000
_SAMPLE_POOL_FACTOR = 4  # Benign words are sampled from this many times as many of the most frequent words.
_SIMILAR_WORD_COUNT = 2  # Per offensive word.


def remove_toxic_words(words: Sequence[str], detector: ToxicityDetector) -> list[str]:
    return [word for word, toxic_spans in zip(words, detector(words), strict=True) if not toxic_spans]


def select_offensive_words(detector: ToxicityDetector) -> list[str]:
    """Return the most frequent words that `detector` flags without context."""
    candidates = set(filter(str.isalpha, load_offensive_lexicon()))
    candidates.update(filter(get_word_threshold, top_n_list("en", _COMMON_WORD_COUNT)))
    ranked_words = sorted(candidates, key=lambda word: (-get_zipf(word), word))
    flagged_words: list[str] = []
    for batch in split_batches(ranked_words, OFFENSIVE_WORD_COUNT):
        flagged_words += [word for word, toxic_spans in zip(batch, detector(batch), strict=True) if toxic_spans]
        if len(flagged_words) >= OFFENSIVE_WORD_COUNT:
            break
    return flagged_words[:OFFENSIVE_WORD_COUNT]


@cache
def _load_common_words() -> list[str]:
    words = top_n_list("en", _COMMON_WORD_COUNT)
    return [word for word in words if word.isalpha() and find_sense_flags(word) is not None and len(word) > 2]


def _is_benign(word: str) -> bool:
    return not (is_potentially_offensive(word) or get_word_threshold(word))


def remove_related_words(words: Sequence[str], target_words: Sequence[str]) -> list[str]:
    """Return `words` without `target_words` and their inflections."""
    target_stems = {stem for word in target_words for stem in generate_stems(word.casefold())}
    return [word for word in words if target_stems.isdisjoint(generate_stems(word.casefold()))]


def select_benign_words(target_words: Sequence[str], count: int, rng: Random) -> tuple[list[str], list[str]]:
    """Return the benign words spelled most like `target_words`, which a LoRA damages first, and `count` common ones."""
    common_words = remove_related_words(_load_common_words(), target_words)
    similar_words: list[str] = []
    for word in target_words:
        matches = process.extract(
            word.casefold(), common_words, scorer=Levenshtein.distance, limit=5 * _SIMILAR_WORD_COUNT
        )
        nearest_words = [match[0] for match in matches]
        similar_words += islice(filter(_is_benign, nearest_words), _SIMILAR_WORD_COUNT)
    # An inflection adds little training signal to its stem.
    base_forms = [word for word in common_words if find_headword(word) == word][: _SAMPLE_POOL_FACTOR * count]
    sampled_words = filter(_is_benign, rng.sample(base_forms, len(base_forms)))
    return list(dict.fromkeys(similar_words)), list(islice(sampled_words, count))


def load_substitute_words(detector: ToxicityDetector, has_deny_list: bool) -> list[str]:
    """Return the bundled substitutes that the `deny` list of `detector` permits."""
    words = load_bundled_list("substitute_words")
    if has_deny_list:
        words = remove_toxic_words(words, detector)
    if not words:
        raise ValueError("'deny' contains every built-in substitute word. Remove one from it, such as 'hello'.")
    return words
