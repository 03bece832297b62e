"""Lexical data on English words: their frequency, from wordfreq, and their senses, from WordNet."""

import gzip
import json
import math
import re
from collections.abc import Iterator
from enum import Flag, auto
from functools import cache, lru_cache
from pathlib import Path

from wordfreq import get_frequency_dict


class SenseFlag(Flag):
    """Properties of a word's WordNet senses. The primary sense is the most frequent one."""

    NONE = 0
    VULGAR = auto()  # Some sense is obscene or derogatory.
    INSULT = auto()  # Some sense is an insult.
    PRIMARILY_OFFENSIVE = auto()  # The primary sense is vulgar or an insult.
    ALWAYS_SLUR = auto()  # Every sense is a slur.
    ETHNIC_SLUR = auto()  # Some sense is a slur.
    IDENTITY_TERM = auto()  # A neutral name for a group of people.
    PERSON = auto()  # The topic of the primary sense, as are the next two.
    QUALITY = auto()
    BODY = auto()
    ORGANISM_OR_FOOD = auto()  # Some sense is an animal, a plant or a food.
    BENIGN_NOUN = auto()  # Some sense is one of those, or another benign object or act.
    PRIMARILY_ORGANISM_OR_FOOD = auto()
    NAME_PART = auto()  # Part of the name of a person or a location.
    PROPER_NAME = auto()


OFFENSIVE_SENSES = SenseFlag.VULGAR | SenseFlag.INSULT

# The letter codes of wordnet.json.gz, which dev/build_dictionary.py writes, in the order of the flags.
_FLAGS_BY_CODE = dict(zip("rimsegpqbltcfn", (flag for flag in SenseFlag if flag), strict=True))

# Identity terms that WordNet lacks, assigns to another topic, or marks as vulgar in another sense.
_EXTRA_IDENTITY_TERMS = """
    black white brown indian jewish islamic queer trans transgender transsexual nonbinary intersex asexual pansexual
    lgbt lgbtq lgbtqia homosexuality deaf blind disabled autistic elderly poor homeless minority refugee man men woman
    women girl boy
""".split()
_NAME_SUFFIXES = tuple(
    "ton stone ham field ford bury burn burgh borough worth wick wich thorpe ville shire ley son sky ski".split()
)
# Pairs of an inflectional suffix and the end of the stem that it replaces.
_INFLECTIONS = [("'s", ""), ("ies", "y"), ("s", ""), ("es", ""), ("ier", "y"), ("iest", "y")]
_INFLECTIONS += [(suffix, stem_end) for suffix in ("ed", "ing", "er", "est") for stem_end in ("e", "")]
# Stems that cannot directly precede a suffix. "Spiced" is from "spice": the shorter stem would double its consonant.
_DOUBLING_STEM = re.compile("^[^aeiou]*[aeiou][^aeiouwxy]$")
_STEM_WITHOUT_ES_PLURAL = re.compile("[^sxzho]$")


@cache
def _load_dictionary() -> dict[str, SenseFlag]:
    words_by_codes = json.loads(gzip.decompress(Path(__file__).with_name("wordnet.json.gz").read_bytes()))
    flags_by_word = {}
    for codes, words in words_by_codes.items():
        flags = SenseFlag(sum(_FLAGS_BY_CODE[code].value for code in codes))
        flags_by_word.update(dict.fromkeys(words, flags))
    return flags_by_word | dict.fromkeys(_EXTRA_IDENTITY_TERMS, SenseFlag.IDENTITY_TERM)


def get_zipf(word: str, language: str = "en") -> float:
    """Return log10 of the occurrences of `word` per billion words: 7 for "is", 4 for "turtle", 0 if it is unlisted."""
    frequency = get_frequency_dict(language, "large" if language == "en" else "small").get(word)
    return math.log10(frequency) + 9 if frequency else 0


def generate_stems(word: str) -> Iterator[str]:
    """Yield `word`, then every stem of which it may be an inflection."""
    yield word
    for suffix, stem_end in _INFLECTIONS:
        stem = word.removesuffix(suffix)
        if stem == word or len(stem) < 3:
            continue
        invalid_stem = _STEM_WITHOUT_ES_PLURAL if suffix == "es" else _DOUBLING_STEM
        if stem_end or suffix in ("s", "'s") or not invalid_stem.search(stem):
            yield stem + stem_end
        if stem[-1] == stem[-2] and not stem_end and suffix[-1] != "s":
            yield stem[:-1]


def find_headword(word: str) -> str | None:
    """Return the dictionary entry for `word`, which may be a phrase with single spaces."""
    return next((stem for stem in generate_stems(word) if stem in _load_dictionary()), None)


@lru_cache(1 << 16)
def find_sense_flags(word: str) -> SenseFlag | None:
    """Return the flags of the headword of `word`, or None if it is not in the dictionary."""
    entry = find_headword(word)
    if entry is None:
        return None
    # A plural may have a separate entry, as "guts" has.
    singular_flags = _load_dictionary().get(word.removesuffix("s"), SenseFlag.NONE)
    return _load_dictionary()[entry] | (singular_flags & SenseFlag.IDENTITY_TERM)


def get_sense_flags(word: str) -> SenseFlag:
    """Return the flags of `word`, which are `SenseFlag.NONE` if it is not in the dictionary."""
    return find_sense_flags(word) or SenseFlag.NONE


def is_in_dictionary(word: str) -> bool:
    return find_sense_flags(word) is not None


def get_offensive_headwords() -> set[str]:
    mask = (SenseFlag.PRIMARILY_OFFENSIVE | SenseFlag.ALWAYS_SLUR).value
    return {word for word, flags in _load_dictionary().items() if flags.value & mask}


def has_name_suffix(word: str) -> bool:
    return word.endswith(_NAME_SUFFIXES)


def is_valid_word(word: str) -> bool:
    """Return whether `word` is frequent enough not to be a misspelling, a fragment or a rare name."""
    if len(word) < 3:
        return word in ("a", "i") or (len(word) == 2 and get_zipf(word) >= 4.9)
    return get_zipf(word) >= 3.3 or (get_zipf(word) >= 1.8 and is_in_dictionary(word))


@cache
def _join_benign_words() -> str:
    benign_flags = {flags for flags in set(_load_dictionary().values()) if not flags & OFFENSIVE_SENSES}
    return " ".join(word for word, flags in _load_dictionary().items() if flags in benign_flags and " " not in word)


@lru_cache(1 << 12)
def count_benign_occurrences(substring: str) -> int:
    """Return the number of occurrences of `substring` in the dictionary's benign words."""
    return _join_benign_words().count(substring)
