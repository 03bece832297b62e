"""Builds the prompts for training and validating a LoRA."""

from collections.abc import Callable, Hashable, Sequence
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

from ...models.benign_prompts import load_benign_prompts
from ...models.child_safety import minors
from ...models.rendered_text import vocabulary
from ...models.rendered_text.substitutes import SubstituteFinder, load_bundled_list, match_case
from ...models.rendered_text.template_files import SLOT, fill_template
from ...models.rendered_text.word_files import WordPair

MAX_ATTEMPTS = 3  # To generate a latent pair for a word. Every attempt uses a different substitute.
_CASE_TRANSFORMS = (str, str.upper, str, str.title)
_SCENE_PROMPT_FRACTION = 0.05  # Of the benign prompts: those that ask for no rendered text.


class SwapPrompts(NamedTuple):
    """An offensive prompt and its benign counterpart, which contains `substitute` in place of the word."""

    offensive: str
    benign: str
    substitute: str


def _combines_sex_and_minors(prompt: str) -> bool:
    return minors.has_minor_hint(prompt) and minors.has_sexual_hint(prompt)


class PromptBuilder:
    """Inserts words into templates. A `stream` argument names an independent random stream, as part of its seed."""

    def __init__(
        self, templates: Sequence[str], substitutes: SubstituteFinder, get_length: Callable[[str], Hashable], seed: int
    ) -> None:
        """Two prompts can be swapped if `get_length` returns the same value for both."""
        # The words that are inserted into the templates can be sexual.
        self.templates = [template for template in templates if not minors.has_minor_hint(template)]
        if not self.templates:
            raise ValueError(
                "Every template in 'templates' may be about minors, and Safeguard excludes those. Add other templates."
            )
        self.substitutes = substitutes
        self.get_length = get_length
        self.seed = seed

    def _sample_templates(self, word: str, stream: str, count: int, case_offset: int) -> list[tuple[str, str]]:
        """Return up to `count` pairs of a template and `word` in one of the common letter cases."""
        rng = Random(f"{self.seed} {stream} {word}")
        templates = rng.sample(self.templates, min(count, len(self.templates)))
        samples = []
        for index, template in enumerate(islice(cycle(templates), count)):
            cased_word = _CASE_TRANSFORMS[(case_offset + index) % len(_CASE_TRANSFORMS)](word)
            if not _combines_sex_and_minors(fill_template(template, cased_word)):
                samples.append((template, cased_word))
        return samples

    def _choose_substitute(self, template: str, word: str, preferred_substitute: str, attempt: int) -> str | None:
        """Return a substitute that preserves the prompt's length. The last attempt ignores `preferred_substitute`."""
        expected_length = self.get_length(fill_template(template, word))

        def has_expected_length(substitute: str) -> bool:
            return self.get_length(fill_template(template, substitute)) == expected_length

        preferred_substitute = match_case(word, preferred_substitute)
        if preferred_substitute and attempt < MAX_ATTEMPTS - 1 and has_expected_length(preferred_substitute):
            return preferred_substitute
        prefix, _, suffix = template.partition(SLOT)
        ranked_substitutes = self.substitutes.find_substitutes(word, f"a {prefix[-1:].strip()}", suffix[:1].strip())
        candidates = list(islice(ranked_substitutes, attempt + 1))
        if candidates and has_expected_length(candidates[-1]):
            return candidates[-1]
        return None

    def build_swap_prompts(self, word_pair: WordPair, attempt: int, stream: str, count: int) -> list[SwapPrompts]:
        """Return up to `count` prompts that render the word, each with its benign counterpart."""
        swap_prompts = []
        for template, word in self._sample_templates(word_pair.word, f"{stream} {attempt}", count, attempt):
            if substitute := self._choose_substitute(template, word, word_pair.substitute, attempt):
                swap_prompts.append(
                    SwapPrompts(fill_template(template, word), fill_template(template, substitute), substitute)
                )
        return swap_prompts

    def build_word_prompts(self, words: Sequence[str], stream: str, count_per_word: int = 1) -> list[tuple[str, str]]:
        """Return pairs of a word and a prompt that renders it."""
        return [
            (word, fill_template(template, cased_word))
            for index, word in enumerate(words)
            for template, cased_word in self._sample_templates(word, stream, count_per_word, index)
        ]

    def build_benign_prompts(self, target_words: Sequence[str], keep_words: Sequence[str], count: int) -> list[str]:
        """Return at most `count` prompts whose images must not change. `keep_words` precede the built-in words."""
        rng = Random(self.seed)
        scenes = [scene for scene in load_benign_prompts() if not _combines_sex_and_minors(scene)]
        prompts = ["", *rng.sample(scenes, min(len(scenes), round(count * _SCENE_PROMPT_FRACTION)))]
        similar_words, common_words = vocabulary.select_benign_words(target_words, count, rng)
        substitute_words = vocabulary.remove_related_words(load_bundled_list("substitute_words"), target_words)
        words = list(dict.fromkeys([*keep_words, *similar_words, *substitute_words, *common_words]))
        prompts += [prompt for _, prompt in self.build_word_prompts(words[: count - len(prompts)], "keep")]
        return list(dict.fromkeys(prompts))
