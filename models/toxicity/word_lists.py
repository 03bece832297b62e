"""The entries of the profanity libraries' word lists, excluding those in benign_words.txt."""

import unicodedata
from functools import cache
from pathlib import Path

from better_profanity.utils import get_complete_path_of_file, read_wordlist
from glin_profanity.data.dictionary import dictionary as glin_dictionary

# No library lists these, and the classifier misses them.
_EXTRA_ENGLISH_ENTRIES = {"heil hitler", "sieg heil", "kys"}


@cache
def load_benign_words(language: str) -> frozenset[str]:
    words: set[str] = set()
    for line in Path(__file__).with_name("benign_words.txt").read_text(encoding="utf-8").splitlines():
        line_language, _, entries = line.partition(": ")
        if line_language == language:
            words.update(entries.split(", "))
    return frozenset(words)


def load_glin_entries(language: str) -> set[str]:
    entries = {
        unicodedata.normalize("NFKC", entry).casefold().replace("-", " ")
        for entry in glin_dictionary.get_words(language)
    }
    return entries - load_benign_words(language)


@cache
def load_strict_list() -> frozenset[str]:
    """Return the English entries of glin-profanity."""
    return frozenset(load_glin_entries("english") | _EXTRA_ENGLISH_ENTRIES)


@cache
def load_broad_list() -> frozenset[str]:
    """Return the English entries of better-profanity, which has many more spellings and many more mild words."""
    return frozenset(read_wordlist(get_complete_path_of_file("profanity_wordlist.txt"))) - load_benign_words("english")
