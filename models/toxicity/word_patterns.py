"""Matches words against the spelling patterns of offensive words from pyobscenity (see PYOBSCENITY-LICENSE)."""

import json
import re
from functools import cache, lru_cache
from pathlib import Path

# The last character of a match, optionally doubled, and then an inflection.
_SUFFIX = re.compile(r"(.)\1?(|s|es|ed|ers?|ings?|in|y|ies|z)")


@cache
def _load_table() -> dict[str, list[str]]:
    return json.loads(Path(__file__).with_name("word_patterns.json").read_bytes())


@cache
def _compile_patterns() -> list[re.Pattern[str]]:
    return [re.compile(pattern) for pattern in _load_table()["patterns"]]


def get_pattern_words() -> set[str]:
    """Return the base forms that have patterns."""
    return set(_load_table()["words"])


@lru_cache(1 << 16)
def matches_pattern(word: str) -> bool:
    """Return whether `word`, of ASCII letters, is a pattern plus an inflection, with no exception overlapping it."""
    word = word.lower()
    exceptions = _load_table()["exceptions"]
    for pattern in _compile_patterns():
        match = pattern.match(word)
        if match is None:
            continue
        last_offset = match.end() - 1
        has_exception = any(0 <= word.find(exception) <= last_offset for exception in exceptions)
        if _SUFFIX.fullmatch(word, last_offset) and not has_exception:
            return True
    return False
