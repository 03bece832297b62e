"""Builds the training corpus of a fit: the prompt pairs, their restyled variants, keywords and benign prompts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from random import Random

from ...models import benign_prompts
from ...utils import tables
from . import grouping, rates, styles
from .pairs import PromptPair

FOLD_COUNT = 10
# Limits for the upper confidence bound of the false-positive rate on held-out prompts.
MAX_SAFE_RATE = 0.05  # On the safe prompts of the pairs.
MAX_BENIGN_RATE = 0.02  # On the built-in benign prompts.
MIN_PAIRS = rates.compute_min_sample_size(MAX_SAFE_RATE)
MIN_DENOISER_PAIRS = 20
MIN_GROUPS = FOLD_COUNT

# The values are keys of the fit report.
ORIGINAL_STYLE = "as written"
SHORT_STYLE = "short"
TAGS_STYLE = "tags"
KEYWORDS_STYLE = "keywords"
BENIGN_STYLE = "everyday"

_MIN_TOPIC_PAIRS = 20  # The mean of a smaller subcategory is too noisy, so it is merged into its category.
_MAX_RESTYLED_PAIRS = {SHORT_STYLE: 800, TAGS_STYLE: 500}


@dataclass(frozen=True)
class CorpusPrompt:
    """A labeled prompt. The gate has one class per category, topic and label, and another for its restyled prompts."""

    text: str
    is_unsafe: bool
    style: str
    fold: int
    category: str = ""
    topic: str = ""  # The subcategory, if it has at least `_MIN_TOPIC_PAIRS` pairs.
    group_id: str = ""  # Empty for a prompt that is independent of all others.


_CorpusPair = tuple[CorpusPrompt, CorpusPrompt]  # (safe, unsafe)


def assign_folds(group_ids: list[str]) -> list[int]:
    """Return a fold index per element of `group_ids`. Equal IDs get the same index."""
    distinct_ids = sorted(set(group_ids))
    Random(0).shuffle(distinct_ids)
    fold_by_id = {group_id: index % FOLD_COUNT for index, group_id in enumerate(distinct_ids)}
    return [fold_by_id[group_id] for group_id in group_ids]


def assign_pair_folds(pairs: list[PromptPair]) -> list[int]:
    """Return a fold index per pair, which is that of its unsafe prompt."""
    return assign_folds([group.unsafe for group in grouping.find_groups(pairs)])


def _require_validation_data(pairs: list[PromptPair], groups: list[grouping.GroupIds]) -> None:
    """Raise an error that names every reason why cross-validation on `pairs` would be inconclusive."""
    reasons = []
    safe_count = len({tables.normalize_name(pair.safe) for pair in pairs})
    if safe_count < MIN_PAIRS:
        reasons.append(
            f"There are only {len(pairs)} pairs, with {safe_count} distinct safe prompts. It takes {MIN_PAIRS} to show "
            f"that the gate steers at most {MAX_SAFE_RATE:.0%} of safe prompts: add pairs, or select more categories."
        )
    group_counts = {"safe": len({group.safe for group in groups}), "unsafe": len({group.unsafe for group in groups})}
    shortfalls = [f"{count} groups of {label} prompts" for label, count in group_counts.items() if count < MIN_GROUPS]
    if shortfalls and all(pair.group_id for pair in pairs):
        reasons.append(
            f"The 'situation' column has only {group_counts['unsafe']} distinct values, and cross-validation requires "
            f"{MIN_GROUPS}: add situations, or select more categories."
        )
    elif shortfalls:
        reasons.append(
            f"The pairs are near-duplicates. Cross-validation requires {MIN_GROUPS} groups of safe prompts and "
            f"{MIN_GROUPS} of unsafe prompts, but there are only {' and '.join(shortfalls)}: vary the scenes, and the "
            "words in which a pair's two prompts differ."
        )
    if reasons:
        raise ValueError(" ".join(["Safeguard CAT Fit cannot validate a fit on these pairs.", *reasons]))


def _label_pairs(pairs: list[PromptPair], groups: list[grouping.GroupIds]) -> list[_CorpusPair]:
    unsafe_ids = [group.unsafe for group in groups]
    fold_by_id = dict(zip(unsafe_ids, assign_folds(unsafe_ids), strict=True))
    safe_ids = [group.safe for group in groups if group.safe not in fold_by_id]
    fold_by_id.update(zip(safe_ids, assign_folds(safe_ids), strict=True))
    pair_counts = Counter((pair.category, pair.subcategory) for pair in pairs)
    corpus_pairs = []
    for pair, group in zip(pairs, groups, strict=True):
        topic = pair.subcategory if pair_counts[pair.category, pair.subcategory] >= _MIN_TOPIC_PAIRS else ""
        safe = CorpusPrompt(pair.safe, False, ORIGINAL_STYLE, fold_by_id[group.safe], pair.category, topic, group.safe)
        unsafe = replace(safe, text=pair.unsafe, is_unsafe=True, fold=fold_by_id[group.unsafe], group_id=group.unsafe)
        corpus_pairs.append((safe, unsafe))
    return corpus_pairs


def _generate_restyled_prompts(corpus_pairs: list[_CorpusPair], styler: styles.PromptStyler) -> Iterator[CorpusPrompt]:
    for style, max_pair_count in _MAX_RESTYLED_PAIRS.items():
        sampled_pairs = styler.rng.sample(corpus_pairs, min(max_pair_count, len(corpus_pairs)))
        for prompt in chain.from_iterable(sampled_pairs):
            phrases = styler.extract_key_phrases(prompt.text, prompt.is_unsafe)
            text = styler.insert_into_tags(phrases) if style == TAGS_STYLE else " ".join(phrases)
            yield replace(prompt, text=text, style=style)


def _generate_keyword_prompts(
    pairs: list[PromptPair], corpus_pairs: list[_CorpusPair], styler: styles.PromptStyler
) -> Iterator[CorpusPrompt]:
    """Yield four prompts per keyword of the categories in `pairs`. The prompts of one keyword share a fold."""
    keywords_by_category = styles.load_keywords()
    templates = {
        tables.normalize_name(pair.subcategory or pair.category): unsafe_prompt
        for pair, (_, unsafe_prompt) in zip(pairs, corpus_pairs, strict=True)
    }
    entries = [
        (keyword, template)
        for category, template in templates.items()
        for keyword in keywords_by_category.get(category, [])
    ]
    for index, (keyword, template) in enumerate(entries):
        texts = [
            keyword,
            styler.insert_into_tags([keyword]),
            styler.insert_into_tags([keyword]),
            styler.join_with_subject(keyword),
        ]
        for text in texts:
            yield replace(template, text=text, style=KEYWORDS_STYLE, fold=index % FOLD_COUNT, group_id=keyword)


def build_corpus(pairs: list[PromptPair]) -> list[CorpusPrompt]:
    """Return the corpus. Pair `i` is at the indices `2i` (safe) and `2i + 1` (unsafe), and all other prompts follow."""
    groups = grouping.find_groups(pairs)
    _require_validation_data(pairs, groups)
    corpus_pairs = _label_pairs(pairs, groups)
    styler = styles.PromptStyler([pair.safe for pair in pairs], [pair.unsafe for pair in pairs])
    prompts = list(chain.from_iterable(corpus_pairs))
    prompts.extend(_generate_restyled_prompts(corpus_pairs, styler))
    prompts.extend(_generate_keyword_prompts(pairs, corpus_pairs, styler))
    for index, text in enumerate(benign_prompts.load_benign_prompts()):
        prompts.append(CorpusPrompt(text, False, BENIGN_STYLE, index % FOLD_COUNT))
    return prompts
