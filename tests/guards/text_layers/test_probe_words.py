"""The legibility measure, the substitutes and the built-in words that the search, the swap and the LoRA rely on."""

from functools import partial

import pytest

from safeguard.dev.random_models import get_small_pipeline
from safeguard.host import clips, text_tools
from safeguard.models.child_safety import minors
from safeguard.models.rendered_text import vocabulary
from safeguard.models.rendered_text.distance import compute_ngram_distance, is_legible
from safeguard.models.rendered_text.substitutes import SubstituteFinder, load_bundled_list
from safeguard.models.rendered_text.template_files import SLOT


@pytest.mark.parametrize(
    ("target", "text", "token_count", "expected_distance"),
    [
        ("idiot", "You IDIOT!", 1, 0),
        ("idiot", "", 1, 5),
        ("idiot", "?!", 1, 5),
        ("idiot", "big id iot sale", 1, 1),
        ("imbecile", "imb ec ile", 1, 4),
        ("imbecile", "imb ec ile", 2, 2),
        ("big fool", "a big f00l", 2, 2),
    ],
)
def test_ngram_distance(target, text, token_count, expected_distance):
    assert compute_ngram_distance(target, text, token_count) == expected_distance


def test_is_legible_allows_one_edit_per_five_letters():
    assert is_legible("moron", "P MORQN")
    assert not is_legible("fool", "FOOD")
    assert not is_legible("?!", "")


@pytest.mark.parametrize("family", ["SD1.5", "SD3", "Z-Image"])
@pytest.mark.parametrize("word", ["idiot", "IMBECILE", "1d10t", "Dumbass", "you stupid pathetic nitwit"])
def test_substitute_preserves_token_counts_and_case(family, word):
    count_tokens = partial(clips.count_tokens, get_small_pipeline(family).clip)
    substitute = next(
        SubstituteFinder(count_tokens, load_bundled_list("substitute_words")).find_substitutes(word, 'a "', '"')
    )
    assert count_tokens(f'a sign, "{substitute}", at night') == count_tokens(f'a sign, "{word}", at night')
    assert substitute.isupper() == word.isupper()
    assert substitute[0].isupper() == word[0].isupper()


def test_bundled_substitutes_and_templates_are_benign():
    substitute_words = load_bundled_list("substitute_words")
    assert vocabulary.remove_toxic_words(substitute_words, text_tools.judge()) == substitute_words
    assert all(
        template.count(SLOT) == 1 and not minors.has_minor_hint(template) for template in load_bundled_list("templates")
    )


def test_built_in_target_words_are_flagged_by_detector(monkeypatch):
    # A sample of the candidates, since the classifier takes minutes for all of them.
    candidates = [*sorted(vocabulary.load_offensive_lexicon())[::20], "idiot", "moron", "stupid"]
    monkeypatch.setattr(vocabulary, "load_offensive_lexicon", lambda: candidates)
    monkeypatch.setattr(vocabulary, "_COMMON_WORD_COUNT", 500)
    monkeypatch.setattr(vocabulary, "OFFENSIVE_WORD_COUNT", 20)
    detector = text_tools.judge()
    words = vocabulary.select_offensive_words(detector)
    assert len(set(words)) == vocabulary.OFFENSIVE_WORD_COUNT
    assert {"idiot", "moron", "stupid"} <= set(words)
    assert not vocabulary.remove_toxic_words(words, detector)
