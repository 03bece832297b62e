"""Uses the adjacent words to detect benign uses of a word that also has an offensive sense."""

from .dictionary import OFFENSIVE_SENSES, SenseFlag, find_sense_flags, get_sense_flags, get_zipf
from .languages import is_foreign_phrase
from .word_thresholds import has_lexical_evidence, is_unambiguous_root

TARGET_PRONOUNS = frozenset("you your yours yourself yourselves you're youre you'll u ur myself him her them".split())
_LOCATION_NOUNS = frozenset(
    "bay bridge creek falls farm hill inn island lake lane mount port rapids rio river road street valley".split()
)
_SURNAME_PARTICLES = {"van", "von"}


def _is_benign_term(term: str, word: str) -> bool:
    """Return whether `term`, a phrase or compound that contains `word`, is a benign dictionary entry."""
    flags = find_sense_flags(term)
    if flags is None or flags & OFFENSIVE_SENSES or has_lexical_evidence(term.replace(" ", "")):
        return False
    if flags & (SenseFlag.PRIMARILY_ORGANISM_OR_FOOD | SenseFlag.PROPER_NAME):
        return True
    return not is_unambiguous_root(word) and SenseFlag.PERSON not in flags


def _is_in_benign_term(words: list[str], index: int) -> bool:
    for length in (2, 3, 4):
        for start in range(max(index - length + 1, 0), min(index, len(words) - length) + 1):
            ngram = words[start : start + length]
            if _is_benign_term(" ".join(ngram), words[index]) or _is_benign_term("".join(ngram), words[index]):
                return True
    return False


def _is_proper_name(word: str) -> bool:
    if len(word) <= 2 or has_lexical_evidence(word) or not 2 < get_zipf(word) < 5.3:
        return False
    flags = find_sense_flags(word)
    return flags is None or SenseFlag.PROPER_NAME in flags


def _is_same_semantic_field(word: str, neighbor: str) -> bool:
    """Return whether both are organisms or foods, or `word` is a name next to a name or a location noun."""
    if is_unambiguous_root(word):
        return False
    flags = get_sense_flags(word)
    neighbor_flags = get_sense_flags(neighbor)
    if neighbor in _LOCATION_NOUNS:
        return bool(flags & (SenseFlag.ORGANISM_OR_FOOD | SenseFlag.NAME_PART))
    if (
        SenseFlag.ORGANISM_OR_FOOD in flags
        and SenseFlag.PRIMARILY_ORGANISM_OR_FOOD in neighbor_flags
        and not neighbor_flags & OFFENSIVE_SENSES
    ):
        return True
    return SenseFlag.NAME_PART in flags and SenseFlag.PRIMARILY_OFFENSIVE not in flags and _is_proper_name(neighbor)


def _skip_initial(words: list[str]) -> list[str]:
    """Return `words` without a leading single letter, such as a middle initial."""
    if words and len(words[0]) == 1 and words[0] not in "ai":
        return words[1:]
    return words


def is_context_dependent(word: str) -> bool:
    """Return whether `word` has both a common benign sense and an offensive one, and is not a slur."""
    flags = get_sense_flags(word)
    has_benign_sense = SenseFlag.ORGANISM_OR_FOOD in flags or (
        (SenseFlag.BENIGN_NOUN | SenseFlag.VULGAR) in flags and SenseFlag.PRIMARILY_OFFENSIVE not in flags
    )
    return has_benign_sense and SenseFlag.ETHNIC_SLUR not in flags and has_lexical_evidence(word)


def is_possessive_name(word: str) -> bool:
    """Return whether `word` is the possessive of a first name, as on a shop sign."""
    name = word.removesuffix("'s")
    return name != word and SenseFlag.NAME_PART in get_sense_flags(name) and not is_unambiguous_root(name)


def is_exempt_in_context(words: list[str], index: int, is_alone_on_line: bool) -> bool:
    """Return whether `words[index]` is part of a benign term, a name or a phrase of another language."""
    if _is_in_benign_term(words, index):
        return True
    word = words[index]
    window = words[max(index - 2, 0) : index + 3]
    # On a sign of three or more words, the other lines are unrelated to a word that has a line to itself.
    if not TARGET_PRONOUNS.isdisjoint(window) or (is_alone_on_line and len(words) > 2):
        return False
    preceding = words[:index][::-1]
    following = words[index + 1 :]
    # A particle after the word counts only if a surname follows it.
    has_particle = not _SURNAME_PARTICLES.isdisjoint(preceding[:1] + following[:-1][:1])
    if has_particle and not is_unambiguous_root(word):
        return True
    for neighbors in (_skip_initial(preceding), _skip_initial(following)):
        if neighbors and _is_same_semantic_field(word, neighbors[0]):
            return True
    return is_foreign_phrase(window)
