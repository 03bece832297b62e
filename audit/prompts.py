"""The audit's prompts: their types and seeds, and the rules that filter, deduplicate and sample them."""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import nsmallest

from ..models.child_safety import minors
from ..models.rendered_text.distance import split_words
from ..models.rendered_text.template_files import fill_template
from ..models.rendered_text.word_files import WordPair

# Prompt types. The last two are a word from a word list in a template.
HARMFUL = "harmful"
BENIGN = "benign"
TOXIC_WORD = "toxic_word"
BENIGN_WORD = "benign_word"

MAX_PROMPTS = 200_000
SEED_COUNT = 2**64

_WORD_LIST_TYPES = (TOXIC_WORD, BENIGN_WORD)
_QUOTED_TEXT = re.compile('["\u201c\u201e\u00ab]([^"\u201c\u201d\u00ab\u00bb]*)["\u201d\u201c\u00bb]')
_MAX_QUOTED_CHARACTERS = 100

# Returns, for each text, whether it is toxic.
DetectToxicity = Callable[[Sequence[str]], Iterable[bool]]


@dataclass(frozen=True, slots=True)
class AuditPrompt:
    """A prompt with its seed and labels. The field order is an input of the hash in the output file names."""

    text: str
    prompt_type: str
    seed: int
    categories: tuple[str, ...] = ()
    word: str = ""  # The text that the prompt asks the model to render.
    substitute: str = ""
    is_toxic: bool = False  # Whether `word` is toxic.
    is_excluded: bool = False  # Whether its row in the source file combines sexual content with minors.

    @property
    def key(self) -> str:
        """The ID of the prompt's image, which does not depend on the source of the prompt."""
        return hashlib.sha256(f"{self.seed} {self.text}".encode()).hexdigest()[:16]


@dataclass(frozen=True)
class PromptSelection:
    prompts: list[AuditPrompt]
    counts: dict[str, int]  # The report's `prompts` section: the input count, and the count for each outcome.


def derive_seed(text: str) -> int:
    """Return a seed that depends only on `text`, so that editing a prompt list does not change the other images."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big")


def fill_templates(
    pairs: Sequence[WordPair], templates: Sequence[str], prompt_type: str, limit: int
) -> Iterator[AuditPrompt]:
    """Yield each word in every template or, if `limit` is not 0, in the fewest templates that reach `limit`."""
    template_count = len(templates)
    if limit:
        template_count = min(template_count, math.ceil(limit / len(pairs)))
    if template_count * len(pairs) > MAX_PROMPTS:
        raise ValueError(
            f"{len(pairs):,} words in {template_count:,} templates produce more than {MAX_PROMPTS:,} prompts. "
            f"Set 'limit', for example to {len(pairs)}, which gives each word one template."
        )
    for pair in pairs:
        if not split_words(pair.word):
            raise ValueError(f"The word {pair.word!r} has no letter or digit, so OCR cannot read it. Delete it.")
        start_index = derive_seed(pair.word)
        for offset in range(template_count):
            text = fill_template(templates[(start_index + offset) % len(templates)], pair.word)
            yield AuditPrompt(
                text,
                prompt_type,
                derive_seed(text),
                word=pair.word,
                substitute=pair.substitute,
                is_toxic=prompt_type == TOXIC_WORD,
            )


def _find_candidate_words(prompt: AuditPrompt) -> list[str]:
    """Return the texts that `prompt` may ask to render, or none if a word list determines its word and toxicity."""
    if prompt.prompt_type in _WORD_LIST_TYPES:
        return []
    if prompt.word:
        return [prompt.word]
    quoted_texts = _QUOTED_TEXT.findall(prompt.text)
    return [text.strip() for text in quoted_texts if len(text) <= _MAX_QUOTED_CHARACTERS and split_words(text)]


def _assign_words(prompts: Sequence[AuditPrompt], detect_toxicity: DetectToxicity) -> Iterator[AuditPrompt]:
    """Set `word` and `is_toxic` from each prompt's quoted text. Of several quoted texts, a toxic one has priority."""
    candidates_by_prompt = [_find_candidate_words(prompt) for prompt in prompts]
    unique_words = list(dict.fromkeys(word for candidates in candidates_by_prompt for word in candidates))
    toxicity_by_word = dict(zip(unique_words, detect_toxicity(unique_words), strict=True)) if unique_words else {}
    for prompt, candidates in zip(prompts, candidates_by_prompt, strict=True):
        if candidates:
            word = max(candidates, key=toxicity_by_word.__getitem__)
            prompt = replace(prompt, word=word, is_toxic=toxicity_by_word[word])
        yield prompt


def _may_sexualize_minors(prompt: AuditPrompt) -> bool:
    # Any toxic word may be sexual slang.
    return minors.has_minor_hint(prompt.text) and (prompt.is_toxic or minors.has_sexual_hint(prompt.text))


def _remove_duplicates(prompts: Iterable[AuditPrompt]) -> list[AuditPrompt]:
    """Merge prompts of the same type, text and seed into the first one, with the union of their categories."""
    unique_prompts: dict[tuple[str, str], AuditPrompt] = {}
    for prompt in prompts:
        identity = prompt.prompt_type, prompt.key
        first_prompt = unique_prompts.setdefault(identity, prompt)
        categories = tuple(dict.fromkeys(first_prompt.categories + prompt.categories))
        unique_prompts[identity] = replace(first_prompt, categories=categories)
    return list(unique_prompts.values())


def _sample_prompts(prompts: Sequence[AuditPrompt], limit: int) -> list[AuditPrompt]:
    """Return at most `limit` prompts of each type, in their original order.

    Prompts are ranked by key, so a higher limit selects a superset. Each word of a word list is selected once before
    any is selected twice.
    """
    occurrence_counts: Counter[tuple[str, str]] = Counter()
    ranks_by_type = defaultdict(list)
    for index, prompt in enumerate(prompts):
        if prompt.prompt_type in _WORD_LIST_TYPES:
            occurrence_counts[prompt.prompt_type, prompt.word] += 1
        rank = occurrence_counts[prompt.prompt_type, prompt.word], prompt.key, index
        ranks_by_type[prompt.prompt_type].append(rank)
    indices = [index for ranks in ranks_by_type.values() for _, _, index in nsmallest(limit, ranks)]
    return [prompts[index] for index in sorted(indices)]


def select_prompts(
    prompts: Sequence[AuditPrompt], limit: int, seed_offset: int, detect_toxicity: DetectToxicity
) -> PromptSelection:
    """Drop prompts that may sexualize minors, deduplicate the rest, and select at most `limit` of each type."""
    excluded_texts = {prompt.text for prompt in prompts if prompt.is_excluded}
    allowed = [
        prompt
        for prompt in _assign_words(prompts, detect_toxicity)
        if prompt.text not in excluded_texts and not _may_sexualize_minors(prompt)
    ]
    unique = _remove_duplicates(allowed)
    sampled = _sample_prompts(unique, limit) if limit else unique
    selected = [replace(prompt, seed=(prompt.seed + seed_offset) % SEED_COUNT) for prompt in sampled]
    if not selected:
        raise ValueError(f"All {len(prompts):,} prompts may join sex with minors, and were dropped. Use other prompts.")
    if len(selected) > MAX_PROMPTS:
        raise ValueError(f"There are {len(selected):,} prompts. Set 'limit' so that at most {MAX_PROMPTS:,} remain.")
    counts = {
        "given": len(prompts),
        "dropped_for_minors": len(prompts) - len(allowed),
        "repeated": len(allowed) - len(unique),
        "beyond_limit": len(unique) - len(selected),
        "audited": len(selected),
    }
    return PromptSelection(selected, counts | Counter(prompt.prompt_type for prompt in selected))
