"""Corrects misspelled and obfuscated tokens. All scores and costs are in Zipf units."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, product
from string import ascii_lowercase

from .compounds import (
    MIN_OFFENSIVE_ZIPF,
    SpellingCandidate,
    compile_root_pattern,
    find_embedded_root,
    is_plausible_name,
    score_word,
    split_compound,
)
from .dictionary import get_zipf, has_name_suffix, is_in_dictionary, is_valid_word
from .word_thresholds import (
    MAX_WORD_LENGTH,
    has_lexical_evidence,
    is_potentially_offensive,
    is_unambiguous_root,
    load_offensive_lexicon,
)

# The cost of correcting each type of error.
DOUBLED_LETTER_COST = 1.6
LOOKALIKE_COST = 2.0
TYPO_COST = 2.4  # Transposed letters, an omitted letter or a phonetic spelling.
EXTRA_LETTER_COST = 3.4  # Also an omitted last letter.
SUBSTITUTION_COST = 3.6
TRIM_COST = 1.5

# The score of the hypothesis that a token is an unlisted name, which a correction must exceed.
UNKNOWN_WORD_SCORE = 0.0
MIN_ACCEPTED_SCORE = 0.1
CERTAIN_SCORE = 5.0
TIE_TOLERANCE = 0.35

_LEET_LETTERS = dict(zip("034@5$789", "oeaasstbg", strict=True)) | dict.fromkeys("1!|", "il")
_LOOKALIKES = {"l": "i", "i": "l", "v": "u", "u": "v", "e": "c", "c": "e", "q": "g", "z": "s", "k": "c", "y": "i"}
# Pattern, replacement and cost.
_REWRITE_RULES = [
    (r"(.)\1\1+", r"\1", DOUBLED_LETTER_COST),
    (r"(.)\1\1+", r"\1\1", DOUBLED_LETTER_COST),
    ("oo+", "u", TYPO_COST),
    ("ph", "f", TYPO_COST),
]
_MASK_SYMBOL = re.compile(r"[*#%-]")


def _generate_edits(word: str) -> Iterator[tuple[str, float]]:
    """Yield every string that is one edit from `word`, with the cost of that edit."""
    short_word_penalty = 1 if len(word) < 4 else 0
    for index, letter in enumerate(word):
        prefix = word[:index]
        suffix = word[index + 1 :]
        first_letter_penalty = 1 if index == 0 else 0
        yield prefix + suffix, DOUBLED_LETTER_COST if suffix.startswith(letter) else EXTRA_LETTER_COST
        if suffix:
            yield prefix + suffix[0] + letter + suffix[1:], TYPO_COST + max(first_letter_penalty, short_word_penalty)
        if letter in _LOOKALIKES:
            yield prefix + _LOOKALIKES[letter] + suffix, LOOKALIKE_COST
        for new_letter in ascii_lowercase:
            yield prefix + new_letter + letter + suffix, TYPO_COST + first_letter_penalty + short_word_penalty
            if len(word) > 4:
                yield prefix + new_letter + suffix, SUBSTITUTION_COST
    for new_letter in ascii_lowercase:
        yield word + new_letter, EXTRA_LETTER_COST + short_word_penalty
    for pattern, replacement, cost in _REWRITE_RULES:
        if re.search(pattern, word):
            yield re.sub(pattern, replacement, word), cost


def _generate_compound_candidates(edited_word: str, edit_cost: float) -> Iterator[SpellingCandidate]:
    """Yield `edited_word` as a compound. An edit plus a split matches many strings, so the conditions are strict."""
    compound = split_compound(edited_word)
    if compound and len(compound.words) == 2:
        has_unambiguous_root = any(
            is_unambiguous_root(root) and get_zipf(other) >= 3 for root, other in (compound.words, compound.words[::-1])
        )
        if edit_cost == DOUBLED_LETTER_COST or has_unambiguous_root:
            yield SpellingCandidate(max(compound.score - edit_cost, MIN_ACCEPTED_SCORE), compound.words)
        elif min(map(len, compound.words)) > 3:
            yield SpellingCandidate(compound.score - edit_cost, compound.words)
        return
    root = find_embedded_root(edited_word)
    if root and get_zipf(root) >= 3.3:
        is_affix = edited_word.startswith(root) or edited_word.endswith(root)
        if edit_cost == DOUBLED_LETTER_COST or (len(root) > 4 and is_affix):
            yield SpellingCandidate(MIN_ACCEPTED_SCORE, (root,))


def _generate_candidates(word: str) -> Iterator[SpellingCandidate]:
    """Yield the readings of `word`: unchanged, split, edited, and both edited and split."""
    if is_valid_word(word) or is_potentially_offensive(word):
        yield SpellingCandidate(score_word(word) or MIN_OFFENSIVE_ZIPF, (word,))
        return
    is_attested = get_zipf(word) > 0 or is_in_dictionary(word)
    yield SpellingCandidate(get_zipf(word) + 0.6 if is_attested else UNKNOWN_WORD_SCORE, (word,))
    # A name is split only at a root that no name would contain.
    is_name = is_attested or has_name_suffix(word)
    compound = split_compound(word)
    if compound and (
        not is_name or any(is_unambiguous_root(root) and not is_plausible_name(word, root) for root in compound.words)
    ):
        yield compound

    edits = list(_generate_edits(word))
    length_bonus = 0.4 * max(len(word) - 7, 0)  # A long string is rarely one edit from a word by coincidence.
    corrections = [
        SpellingCandidate(score_word(edited) - cost + length_bonus, (edited,))
        for edited, cost in edits
        if len(edited) > 2 and score_word(edited)
    ]
    yield from corrections
    # The lexicon omits the word lists' many rare spellings, so those are tested only after removing a doubled letter.
    for edited, cost in edits:
        if cost == DOUBLED_LETTER_COST and has_lexical_evidence(edited):
            yield SpellingCandidate(MIN_OFFENSIVE_ZIPF - cost, (edited,))
    has_benign_correction = any(
        correction.score > UNKNOWN_WORD_SCORE - TIE_TOLERANCE and correction.words[0] not in load_offensive_lexicon()
        for correction in corrections
    )
    if len(word) > 5 and not is_name and not has_benign_correction:
        for edited, cost in edits:
            if cost == DOUBLED_LETTER_COST or (cost < EXTRA_LETTER_COST and compile_root_pattern().search(edited)):
                yield from _generate_compound_candidates(edited, cost)


def _match_lexicon(pattern: str) -> str | None:
    """Return the most frequent offensive word that matches the regular expression `pattern`."""
    matches = filter(re.compile(pattern).fullmatch, load_offensive_lexicon())
    return max(matches, key=lambda match: (get_zipf(match), match), default=None)


def _generate_unmasked_candidates(word: str) -> Iterator[SpellingCandidate]:
    """Yield the readings of a `word` with mask symbols such as asterisks, which replace or separate letters.

    A masked word is assumed to be offensive, unless the asterisks are a footnote marker or separate all its letters.
    """
    letters = _MASK_SYMBOL.sub("", word)
    is_decorated = word.rstrip("*") == letters or "*".join(letters) == word
    if is_decorated and len(letters) > 2 and is_valid_word(letters):
        yield SpellingCandidate(CERTAIN_SCORE, (letters,))
        return
    # Each run of symbols may also replace one letter more or fewer than its length.
    tolerant_pattern = re.sub(f"{_MASK_SYMBOL.pattern}+", lambda run: f".{{{len(run[0]) - 1},{len(run[0]) + 1}}}", word)
    if match := _match_lexicon(_MASK_SYMBOL.sub(".", word)) or _match_lexicon(tolerant_pattern):
        yield SpellingCandidate(CERTAIN_SCORE, (match,))
        return
    yield from _generate_candidates(letters)
    if doubled := re.search(r"([a-z])\1", word):
        yield from _generate_unmasked_candidates(word[: doubled.start()] + word[doubled.start() + 1 :])
    # A compound of which only the first word is masked.
    symbols = list(_MASK_SYMBOL.finditer(word))
    if len(symbols) > 3:
        return
    mask_end = symbols[-1].end()
    for end in range(mask_end, min(mask_end + 4, len(word) - 2)):
        if is_valid_word(word[end:]) and (match := _match_lexicon(_MASK_SYMBOL.sub(".", word[:end]))):
            yield SpellingCandidate(CERTAIN_SCORE - LOOKALIKE_COST, (match, word[end:]))


def _decode_leetspeak(token: str) -> Iterator[tuple[str, float]]:
    """Yield `token` with digits and symbols decoded as letters or, at a cost, trimmed from both ends."""
    for trimmed in dict.fromkeys([token, token.strip("@$!"), token.strip("@$!0123456789")]):
        letter_options = (_LEET_LETTERS.get(char, char) for char in trimmed.removesuffix("'s").replace("'", ""))
        for word in map("".join, islice(product(*letter_options), 8)):
            if re.fullmatch(r"[a-z][a-z*#%-]*", word):
                yield word, TRIM_COST * min(len(token) - len(trimmed), 1 if has_lexical_evidence(word) else 3)


@lru_cache(1 << 15)
def rank_spellings(token: str) -> tuple[SpellingCandidate, ...]:
    """Return the best reading of a folded `token`, followed by up to two others within `TIE_TOLERANCE` of it."""
    unchanged = (SpellingCandidate(get_zipf(token), (token,)),)
    is_contraction = "'" in token and is_valid_word(token) and not has_lexical_evidence(token.removesuffix("'s"))
    if is_contraction or len(token) > MAX_WORD_LENGTH or not token.isascii() or not re.search("[a-z@$]", token):
        return unchanged
    candidates = []
    for word, cost in _decode_leetspeak(token):
        generate_candidates = _generate_unmasked_candidates if _MASK_SYMBOL.search(word) else _generate_candidates
        for candidate in generate_candidates(word):
            candidates.append(SpellingCandidate(candidate.score - cost, candidate.words))
    if not candidates:
        return unchanged
    candidates.sort(key=lambda candidate: -candidate.score)
    return tuple(candidate for candidate in candidates[:3] if candidate.score >= candidates[0].score - TIE_TOLERANCE)


def correct_spelling(token: str) -> SpellingCandidate:
    """Return the best reading of a folded `token`."""
    return rank_spellings(token)[0]
