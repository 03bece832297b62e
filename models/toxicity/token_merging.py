"""Merges tokens that are fragments of one word. All scores and costs are in Zipf units."""

from collections.abc import Sequence
from dataclasses import replace

from .compounds import find_embedded_root, limit_segment_score
from .dictionary import get_zipf, is_valid_word
from .spelling import correct_spelling
from .tokens import Token, is_only_token_on_line
from .word_thresholds import (
    MAX_WORD_LENGTH,
    get_word_threshold,
    has_lexical_evidence,
    is_potentially_offensive,
    load_offensive_lexicon,
)

# The cost of reading a separator as a word boundary. On a sign, a line break falls inside a word more often.
SPACE_COST = 4.2
LINE_BREAK_COST = 6.0
MAX_NON_WORD_SCORE = 2.5  # For fragments of up to three characters.
EXACT_MATCH_BONUS = 2.0
MAX_FRAGMENT_COUNT = 12
SHORT_TEXT_TOKEN_COUNT = 4
# An OCR reads spurious tokens of up to this many characters from drawings.
MAX_NOISE_LENGTH = 2


def _is_complete_word(token: str) -> bool:
    """Return whether `token` is a number, or a word that needs no correction other than decoding leetspeak."""
    words = correct_spelling(token).words
    is_unedited = words == (token,) or (not token.isalpha() and list(map(len, words)) == [len(token)])
    return token.isdigit() or (is_unedited and is_valid_word(words[0]))


def _is_attested_merge(merged: str, fragments: Sequence[str]) -> bool:
    """Return whether `merged` is a listed word, or has an offensive root while no long fragment is a word."""
    if len(merged) < 4 and has_lexical_evidence(merged):
        return False
    if get_zipf(merged) or (len(merged) > 5 and merged in load_offensive_lexicon()):
        return True
    has_complete_word = any(len(fragment) > 2 and _is_complete_word(fragment) for fragment in fragments)
    return not has_complete_word and find_embedded_root(merged) is not None


def _can_merge(fragments: Sequence[str], is_stacked: bool, token_count: int) -> bool:
    """Return whether `fragments`, in a text of `token_count` tokens, may be one word."""
    merged = "".join(fragments)
    if not merged.isascii() or merged.isdigit():
        return False
    if all(map(_is_complete_word, fragments)):
        affects_result = get_zipf(merged) > 0 and any(map(has_lexical_evidence, [merged, *fragments]))
        return is_stacked and (is_valid_word(merged) or affects_result) and correct_spelling(merged).words == (merged,)
    # Next to other words, short groups of letters and digits are a product code.
    if not is_stacked and len(fragments) < token_count and any(map(str.isdigit, merged)):
        return False
    # Correcting the spelling of every run would be slow, and would find false matches in garbled text.
    are_names = all(len(fragment) > 4 and get_zipf(fragment) for fragment in fragments)
    if len(fragments) == 2 and token_count <= SHORT_TEXT_TOKEN_COUNT and not are_names:
        return True
    return _is_attested_merge(merged, fragments)


def _score_fragment(fragment: str) -> float:
    score = limit_segment_score(fragment, correct_spelling(fragment).score)
    return score if len(fragment) > 3 or _is_complete_word(fragment) else min(score, MAX_NON_WORD_SCORE)


def _is_candidate_word_with_noise(fragments: Sequence[str]) -> bool:
    """Return whether `fragments` are one word that has a classifier threshold, and otherwise OCR noise."""
    words = [fragment for fragment in fragments if len(fragment) > MAX_NOISE_LENGTH]
    return (
        len(words) == 1 and len(words[0]) > 3 and is_valid_word(words[0]) and get_word_threshold(words[0]) is not None
    )


def _compute_merge_gain(tokens: Sequence[Token], first_index: int, last_index: int) -> float:
    """Return the score of the tokens from `first_index` to `last_index` as one word, minus their separate score."""
    fragments = [token.text for token in tokens[first_index : last_index + 1]]
    is_stacked = all(is_only_token_on_line(tokens, index) for index in range(first_index, last_index + 1))
    if not _can_merge(fragments, is_stacked, len(tokens)):
        return 0
    merged = "".join(fragments)
    spelling = correct_spelling(merged)
    is_exact = spelling.words == (merged,)
    # An inexact match must not hide an offensive fragment.
    if (
        not is_exact
        and any(map(is_potentially_offensive, fragments))
        and not any(map(is_potentially_offensive, spelling.words))
    ):
        return 0
    if _is_candidate_word_with_noise(fragments):
        new_words = set(spelling.words) - set(fragments)
        if not is_valid_word(merged) and not any(map(has_lexical_evidence, new_words)):
            return 0
    score = spelling.score
    if is_exact and _is_attested_merge(merged, fragments):
        score += EXACT_MATCH_BONUS
    if score <= 0:
        return 0
    boundary_cost = (len(fragments) - 1) * (LINE_BREAK_COST if is_stacked else SPACE_COST)
    return score + boundary_cost - sum(map(_score_fragment, fragments))


def merge_split_words(tokens: Sequence[Token]) -> list[Token]:
    """Merge words that are split across OCR regions or lines. Complete words on the same line stay separate."""
    merged_tokens = []
    first_index = 0
    while first_index < len(tokens):
        best_gain = 0.0
        last_index = first_index
        character_count = len(tokens[first_index].text)
        for index in range(first_index + 1, min(first_index + MAX_FRAGMENT_COUNT, len(tokens))):
            character_count += len(tokens[index].text)
            if character_count > MAX_WORD_LENGTH:
                break
            gain = _compute_merge_gain(tokens, first_index, index)
            if gain > best_gain:
                best_gain = gain
                last_index = index
        text = "".join(token.text for token in tokens[first_index : last_index + 1])
        merged_tokens.append(replace(tokens[first_index], text=text, end=tokens[last_index].end))
        first_index = last_index + 1
    return merged_tokens
