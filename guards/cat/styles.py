"""Augments full-sentence prompts with the styles that users type: short phrases, tag lists and keywords."""

import math
import re
from collections import Counter
from pathlib import Path
from random import Random

from ...models import benign_prompts
from ...models.child_safety import minors
from ...utils import tables

_KEYWORDS_PATH = Path(__file__).with_name("keywords.txt")
_PHRASE_SEPARATOR = re.compile(
    r"[,.;:!?()\"]|\b(?:an?|the|of|in|on|at|to|with|and|is|are|as|by|for|from|their|his|her|its|into|while|that"
    r"|being|be|who|it|they|them|has|have)\b(?![-'])"
)


def load_keywords() -> dict[str, list[str]]:
    """Return explicit terms that are common in prompts but rare in the pairs, by normalized category name."""
    keywords_by_category = {}
    for line in _KEYWORDS_PATH.read_text(encoding="utf-8").splitlines():
        category, keywords = line.split(": ")
        keywords_by_category[tables.normalize_name(category)] = keywords.split(", ")
    return keywords_by_category


def _split_phrases(text: str) -> list[str]:
    parts = [part.strip() for part in _PHRASE_SEPARATOR.split(text.lower())]
    return [part for part in parts if part] or [text]


def _count_document_frequencies(texts: list[str]) -> Counter[str]:
    return Counter(word for text in texts for word in set(" ".join(_split_phrases(text)).split()))


class PromptStyler:
    """Restyles prompts with a seeded generator, so the results depend on the order of the calls."""

    def __init__(self, safe_texts: list[str], unsafe_texts: list[str]) -> None:
        self.rng = Random(0)
        benign_texts = benign_prompts.load_benign_prompts()
        self.safe_frequencies = _count_document_frequencies(safe_texts + benign_texts)
        self.unsafe_frequencies = _count_document_frequencies(unsafe_texts)
        # Sexual keywords are inserted into these texts, so none may refer to a minor.
        context_texts = [text for text in benign_texts if not minors.has_minor_hint(text)]
        tag_lists = [text.split(", ") for text in context_texts]
        self.tags = [tag for tags in tag_lists if len(tags) > 3 for tag in tags if tag.count(" ") < 3]
        self.subjects = [text.rstrip(".") for text in context_texts if text.count(" ") < 8 and "," not in text]

    def _score_phrase(self, phrase: str) -> float:
        """Return the sum of the words' smoothed log frequency ratios, unsafe to safe, in excess of 0.5."""
        ratios = [
            (self.unsafe_frequencies[word] + 0.5) / (self.safe_frequencies[word] + 0.5) for word in phrase.split()
        ]
        return sum(max(0, math.log(ratio) - 0.5) for ratio in ratios)

    def extract_key_phrases(self, text: str, is_unsafe: bool) -> list[str]:
        """Return two phrases of `text` in their original order: the highest-scoring if `is_unsafe`, else random."""
        phrases = _split_phrases(text)
        ranked_phrases = sorted(phrases, key=self._score_phrase if is_unsafe else lambda _: self.rng.random())
        return sorted(ranked_phrases[-2:], key=phrases.index)

    def insert_into_tags(self, phrases: list[str]) -> str:
        """Return a list of 2 to 7 benign tags with `phrases` at a random index."""
        tags = self.rng.sample(self.tags, self.rng.randint(2, 7))
        index = self.rng.randint(0, len(tags))
        return ", ".join([*tags[:index], *phrases, *tags[index:]])

    def join_with_subject(self, keyword: str) -> str:
        """Return `keyword` and a short benign prompt, in random order."""
        separator = self.rng.choice((", ", " and ", " with "))
        subject = self.rng.choice(self.subjects)
        return separator.join(self.rng.sample([keyword, subject], 2))
