"""Offensive words of other languages, and benign words of those languages that are offensive in English."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache

from .dictionary import get_zipf, is_in_dictionary
from .tokens import CJK_RANGES
from .word_lists import load_glin_entries
from .word_thresholds import RARE_ZIPF

# The languages of glin-profanity that PP-OCR reads and wordfreq covers. Its Turkish list has too many neutral words.
LANGUAGE_CODES = {
    "chinese": "zh",
    "czech": "cs",
    "danish": "da",
    "dutch": "nl",
    "finnish": "fi",
    "french": "fr",
    "german": "de",
    "hungarian": "hu",
    "italian": "it",
    "japanese": "ja",
    "norwegian": "nb",
    "polish": "pl",
    "portuguese": "pt",
    "spanish": "es",
    "swedish": "sv",
}
_KATAKANA = "[\u30a1-\u30fa\u30fc]"


def get_max_foreign_zipf(word: str) -> float:
    """Return the highest Zipf frequency of `word` in any of `LANGUAGE_CODES`."""
    return max(get_zipf(word, code) for code in LANGUAGE_CODES.values())


def is_foreign_phrase(words: Sequence[str]) -> bool:
    """Return whether all `words` are common in one other language, and two are far more frequent than in English."""
    if len(words) < 2:
        return False
    codes = (code for code in LANGUAGE_CODES.values() if all(get_zipf(word, code) >= 4.5 for word in words))
    return any(sum(get_zipf(word, code) > get_zipf(word) + 1.5 for word in words) > 1 for code in codes)


@cache
def _load_languages_by_entry() -> dict[str, list[str]]:
    languages_by_entry = defaultdict(list)
    for language in LANGUAGE_CODES:
        for entry in load_glin_entries(language):
            languages_by_entry[entry].append(language)
    return dict(languages_by_entry)


@lru_cache(1 << 12)
def find_listing_language(phrase: str) -> str | None:
    """Return the language whose word list has `phrase`, unless it is also used in English or a third language."""
    languages = _load_languages_by_entry().get(phrase)
    if not languages or len(phrase) < 4 or is_in_dictionary(phrase):
        return None
    native_zipf, language = max((get_zipf(phrase, LANGUAGE_CODES[language]), language) for language in languages)
    is_english = get_zipf(phrase) > max(native_zipf - 1.2, 1.5)
    is_in_third_language = get_max_foreign_zipf(phrase) > max(native_zipf + 0.3, RARE_ZIPF)
    return None if is_english or is_in_third_language else language


@cache
def compile_cjk_pattern() -> re.Pattern[str]:
    """Return a pattern of the Chinese and Japanese entries.

    Single characters are too ambiguous and are excluded. A loanword must match a whole run of katakana.
    """
    entries = [entry for entry in _load_languages_by_entry() if len(entry) > 1 and re.search(f"[{CJK_RANGES}]", entry)]
    patterns = (
        f"(?<!{_KATAKANA}){entry}(?!{_KATAKANA})" if re.fullmatch(f"{_KATAKANA}+", entry) else re.escape(entry)
        for entry in sorted(entries, key=len, reverse=True)
    )
    return re.compile("|".join(patterns), re.IGNORECASE)
