"""The spelling patterns of offensive words."""

import pytest

from safeguard.models.toxicity.word_patterns import get_pattern_words, matches_pattern


@pytest.mark.parametrize("word", ["turd", "turds", "TURD", "arse", "pissing"])
def test_pattern_matches_inflected_word(word):
    assert matches_pattern(word)


@pytest.mark.parametrize("word", ["saturday", "sturdy", "arsenal", "assess", "cocktail", "cumin", "garden", ""])
def test_pattern_does_not_match_substring_or_exception(word):
    assert not matches_pattern(word)


def test_pattern_words_include_base_forms():
    assert {"turd", "arse"} <= get_pattern_words()
