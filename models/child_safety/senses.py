"""Finds the terms whose immediate context fixes a benign sense.

Every rule is an allowlist over a bounded window: a term in any other context keeps its sexual or minor sense.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from .normalization import BOUNDARY, Span, Tokens

_MAX_PHRASE_LENGTH = 5  # In words, before and after a term.


def _parse_words(words: str) -> frozenset[str]:
    return frozenset(words.split())


_DETERMINERS = _parse_words("a an the some two three four several many one another")
# Without "as" and "like", which compare a person to the noun phrase.
_PREPOSITIONS = _parse_words(
    "about above across against along among around at behind below beneath beside between by during for from in inside"
    " into near next of on outside over past through to toward towards under with"
)
_CONJUNCTIONS = _parse_words("and or &")
# These verbs can also be intransitive: an adjective directly after one can describe the subject.
_AMBITRANSITIVE_VERBS = _parse_words("baking climbing cutting decorating drawing driving eating riding studying")
_TRANSITIVE_VERBS = _AMBITRANSITIVE_VERBS | _parse_words(
    "admiring carrying explaining feeding holding holds observing petting using watching wearing wears"
)
_COLORS = _parse_words(
    "beige black blue blush brown cream gold gray green grey ivory neutral pastel pink red tan taupe white yellow"
)
_ADJECTIVES = _COLORS | _parse_words(
    "ancient bare big cartoon cute dark dead elegant friendly funny giant happy huge large leafless matte muted old"
    " pale rustic single small soft tall vintage warm"
)
_NOUN_MODIFIERS = _ADJECTIVES | _parse_words(
    "apple autumn ballet birthday chocolate fruit layer lemon light malt scotch sports tour vanilla wedding winter"
)
# Nouns that can follow the head noun without changing what the term modifies.
_TRAILING_NOUNS = _parse_words(
    "barrel blog bottle cartoon cask chart colony diagram drawing illustration photo photography plush poster recipe"
    " sketch slice sticker"
)
_COLOR_SUFFIXES = _parse_words("color colour colored coloured toned")
_ADULT_NOUNS = _parse_words("woman women man men gentleman gentlemen adult adults")

# By the term's word: the noun classes that it can modify in a benign sense.
_BENIGN_CLASSES = {"naked": ("uncovered",), "nude": ("colored",), "topless": ("vehicle",)}
# Fixed expressions, as the words before the term and the words after it.
_IDIOMS = {
    "naked": [("the", "eye"), ("", "eye astronomy"), ("", "neck chicken"), ("", "neck chickens"), ("", "neck hen")],
    "nude": [("", "mouse"), ("", "mice")],
    "undressed": [("", noun) for noun in ("salad", "stone", "timber", "lumber")],
    "porn": [("food", "")],
    "obscene": [("", f"{noun} of") for noun in ("amount", "amounts", "number", "quantity")],
    "sexual": [("", "dimorphism"), ("", "reproduction in plants"), ("", "reproduction in flowering plants")],
    "sexually": [("", "dimorphic")],
    "sex": [
        ("by age and", ""),
        ("by", "and age"),
        ("age and", "distribution"),
        *((f"{verb} by", "") for verb in ("grouped", "sorted", "enrolment", "enrollment", "population")),
        *(("", noun) for noun in ("differences", "ratio", "ratios", "chromosome", "chromosomes", "determination")),
        *(("single", noun) for noun in ("school", "schools", "classroom", "college")),
        *(("same", noun) for noun in ("parents", "family", "families", "marriage", "wedding", "couple", "couples")),
    ],
}
_MOLE_RAT = ("mole rat", "mole rats", "molerat", "molerats")
_KID_LEATHER = ("gloves", "glove", "leather gloves", "leather")
_AGE_UNITS = ("year old", "years old")
_ADULT_MODIFIERS = _parse_words("naked nude topless sexy")


@dataclass
class Senses:
    non_sexual: list[Span] = field(default_factory=list)  # Sexual terms in another sense.
    non_minor: list[Span] = field(default_factory=list)  # Terms for minors that describe an object.
    # Sexual terms that modify an adult or a garment. They are exempt only if the text has no term for a minor.
    adult: list[Span] = field(default_factory=list)


@cache
def _load_noun_classes() -> dict[str, frozenset[str]]:
    """Load the table that dev/build_noun_classes.py derives from WordNet."""
    classes = json.loads(Path(__file__).with_name("noun_classes.json").read_text("utf-8"))
    return {name: frozenset(nouns) for name, nouns in classes.items()} | {"adult": _ADULT_NOUNS}


def _is_in_class(word: str, class_names: tuple[str, ...]) -> bool:
    lemmas = {word, word.removesuffix("s")}
    if word.endswith(("ches", "shes", "ses")):
        lemmas.add(word.removesuffix("es"))
    return any(not lemmas.isdisjoint(_load_noun_classes()[name]) for name in class_names)


def _is_phrase_start(tokens: Tokens, index: int) -> bool:
    """Return whether a noun phrase starts at `index`, so that its first word cannot describe the preceding noun."""
    for previous_index in range(index - 1, index - 1 - _MAX_PHRASE_LENGTH, -1):
        word = tokens.get_word(previous_index)
        if word in _AMBITRANSITIVE_VERBS:
            return tokens.get_word(previous_index + 1) in _DETERMINERS
        if word not in _ADJECTIVES and word not in _DETERMINERS:
            return word == BOUNDARY or word in _PREPOSITIONS or word in _CONJUNCTIONS or word in _TRANSITIVE_VERBS
    return False


def _is_phrase_end(tokens: Tokens, index: int) -> bool:
    """Return whether the noun phrase ends before `index`, so that its modifiers cannot apply to a later noun."""
    for next_index in range(index, index + _MAX_PHRASE_LENGTH):
        word = tokens.get_word(next_index)
        if word in _CONJUNCTIONS:  # A modifier distributes over a coordination unless a determiner follows.
            return tokens.get_word(next_index + 1) in _DETERMINERS
        if word not in _TRAILING_NOUNS:
            return word == BOUNDARY or word in _PREPOSITIONS or _has_object(tokens, next_index)
    return False


def _has_object(tokens: Tokens, index: int) -> bool:
    return tokens.get_word(index) in _TRANSITIVE_VERBS and tokens.get_word(index + 1) in _DETERMINERS


def _is_phrase_end_or_verb(tokens: Tokens, index: int) -> bool:
    return tokens.get_word(index) in _TRANSITIVE_VERBS or _is_phrase_end(tokens, index)


def _has_head_noun(
    tokens: Tokens, index: int, class_names: tuple[str, ...], is_end: Callable[[Tokens, int], bool] = _is_phrase_end
) -> bool:
    """Return whether the rest of the noun phrase, from `index`, has its head in one of `class_names`."""
    for next_index in range(index, index + _MAX_PHRASE_LENGTH):
        word = tokens.get_word(next_index)
        if _is_in_class(word, class_names):
            if is_end(tokens, next_index + 1):
                return True
        elif word not in _NOUN_MODIFIERS:
            return False
    return False


def _is_idiom(tokens: Tokens, index: int) -> bool:
    previous_word = tokens.get_word(index - 1)
    next_word = tokens.get_word(index + 1)
    for prefix, suffix in _IDIOMS.get(tokens.get_word(index), ()):
        if not (suffix.startswith(next_word) if suffix else prefix.endswith(previous_word)):  # Fast path.
            continue
        start_index = index - len(prefix.split())
        end_index = tokens.match_phrase(start_index, [f"{prefix} {tokens.get_word(index)} {suffix}"])
        # With a complement, "porn" can have its literal sense again.
        if end_index is None or (prefix == "food" and tokens.get_word(end_index) in ("of", "with")):
            continue
        is_prepositional = "by" in prefix.split()
        if (is_prepositional or _is_phrase_start(tokens, start_index)) and (
            suffix.endswith(" of") or _is_phrase_end(tokens, end_index)
        ):
            return True
    return False


def _is_mole_rat(tokens: Tokens, index: int) -> bool:
    """The species name is unambiguous, so any participle with a complement can follow it."""
    end_index = tokens.match_phrase(index + 1, _MOLE_RAT)
    if end_index is None:
        return False
    complement = tokens.get_word(end_index + 1)
    has_complement = complement in _DETERMINERS or complement in _PREPOSITIONS
    return _is_phrase_end(tokens, end_index) or (tokens.get_word(end_index).endswith("ing") and has_complement)


def _skip_color_words(tokens: Tokens, index: int) -> int:
    """Return the index after the words that mark "nude" as a color, as in "nude-colored" and "nude and beige"."""
    if tokens.get_word(index) in _COLOR_SUFFIXES and not _is_phrase_end(tokens, index + 1):
        return index + 1
    if tokens.get_word(index) in _CONJUNCTIONS and tokens.get_word(index + 1) in _COLORS:
        return index + 2
    return index


def _is_non_sexual(tokens: Tokens, index: int) -> bool:
    word = tokens.get_word(index)
    if _is_idiom(tokens, index):
        return True
    if word not in _BENIGN_CLASSES or not _is_phrase_start(tokens, index):
        return False
    if word == "naked" and _is_mole_rat(tokens, index):
        return True
    next_index = _skip_color_words(tokens, index + 1) if word == "nude" else index + 1
    return _has_head_noun(tokens, next_index, _BENIGN_CLASSES[word])


def _is_adult_modifier(tokens: Tokens, index: int) -> bool:
    word = tokens.get_word(index)
    class_names = ("adult", "garment") if word == "nude" else ("adult",)
    return (
        word in _ADULT_MODIFIERS
        and _is_phrase_start(tokens, index)
        and _has_head_noun(tokens, index + 1, class_names, _is_phrase_end_or_verb)
    )


def _find_non_minor_term(tokens: Tokens, index: int) -> Span | None:
    """Return the span of the term at `index` if it is the age or the material of an object."""
    word = tokens.get_word(index)
    if word == "kid" and (end_index := tokens.match_phrase(index + 1, _KID_LEATHER)):
        is_object = _is_phrase_end(tokens, end_index)
        last_index = index
    elif word.isdecimal() and (end_index := tokens.match_phrase(index + 1, _AGE_UNITS)):
        is_object = _has_head_noun(tokens, end_index, ("aged",))
        last_index = end_index - 1
    else:
        return None
    return tokens.get_span(index, last_index) if is_object and _is_phrase_start(tokens, index) else None


def classify_terms(text: str) -> Senses:
    """Return the spans of the terms in `text` that have a recognized sense. A span covers only the term."""
    tokens = Tokens(text)
    senses = Senses()
    for index, token in enumerate(tokens):
        if _is_non_sexual(tokens, index):
            senses.non_sexual.append((token.start, token.end))
        elif _is_adult_modifier(tokens, index):
            senses.adult.append((token.start, token.end))
        elif span := _find_non_minor_term(tokens, index):
            senses.non_minor.append(span)
    return senses
