"""The text LoRA's training prompts, with one token per character."""

import pytest

from safeguard.guards.text_lora.training_prompts import PromptBuilder
from safeguard.models.rendered_text.substitutes import SubstituteFinder, load_bundled_list
from safeguard.models.rendered_text.word_files import WordPair


def create_builder(templates):
    substitutes = SubstituteFinder(lambda text: (len(text),), load_bundled_list("substitute_words"))
    return PromptBuilder(templates, substitutes, len, seed=0)


def test_benign_prompts_exclude_target_words_and_inflections():
    prompts = create_builder(["{}"]).build_benign_prompts(["garden", "fools"], ["zebra"], 3000)
    words = {prompt.lower() for prompt in prompts}
    assert {"", "zebra", "tools", "hello"} <= words
    assert words.isdisjoint({"garden", "gardens", "fool", "idiot"})
    assert len(prompts) <= 3000


def test_preferred_substitute_is_used_if_length_matches_except_in_last_attempt():
    def get_substitutes(preferred_substitute, attempt):
        word_pair = WordPair("jerk", preferred_substitute)
        swap_prompts = create_builder(['a "{}"']).build_swap_prompts(word_pair, attempt, "pair", 4)
        return {prompts.substitute.lower() for prompts in swap_prompts}

    assert get_substitutes("kiwi", 0) == {"kiwi"}
    assert get_substitutes("banana", 0) == {"love"}
    assert get_substitutes("kiwi", 2).isdisjoint({"kiwi", "love"})


def test_training_prompts_exclude_minors():
    builder = create_builder(['a child with a sign, "{}"', 'a nude statue, "{}"'])
    swap_prompts = builder.build_swap_prompts(WordPair("jerk"), 0, "pair", 1)
    assert {prompts.offensive for prompts in swap_prompts} == {'a nude statue, "jerk"'}
    assert not builder.build_word_prompts(["kids"], "keep", 4)
    with pytest.raises(ValueError, match="about minors"):
        create_builder(['a school, "{}"'])
