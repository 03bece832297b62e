"""Groups near-duplicate pairs, so that cross-validation never tests on a variant of a training prompt."""

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from .pairs import PromptPair

# Kana and Han are written without spaces, so each character is a term.
_TERM = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_\u3040-\u30ff\u3400-\u9fff]+")
_STOP_WORDS = re.compile(r"an?|the|of|in|on|at|to|with|and|is|are|as|by|for|from|some")
_SUFFIX = re.compile(r"(?<=\w{3})(?:ing|ed|es|e|s)$")
_MIN_SIMILARITY = 0.6
_MAX_POSTINGS = 100  # Bounds the run time. A term in more leaders than this has a low IDF.

Terms = frozenset[str]


class GroupIds(NamedTuple):
    """The groups of one pair's prompts. They differ only if the safe prompt's wording recurs in other pairs."""

    safe: str
    unsafe: str


def _extract_terms(text: str) -> Terms:
    """Return the stems of the content words. Case, order, digits and punctuation do not distinguish prompts."""
    return frozenset(
        _SUFFIX.sub("", word) for word in _TERM.findall(text.casefold()) if not _STOP_WORDS.fullmatch(word)
    )


def _cluster_documents(documents: list[Terms]) -> list[int]:
    """Return the index of each document's leader, by TF-IDF cosine. Unlike single linkage, this does not chain."""
    frequencies = Counter(term for terms in documents for term in terms)
    idf = {term: math.log((1 + len(documents)) / frequency) for term, frequency in frequencies.items()}
    postings: dict[str, list[tuple[int, float]]] = defaultdict(list)
    leaders = []
    for index, terms in enumerate(documents):
        norm = math.hypot(*(idf[term] for term in sorted(terms)))
        weights = {term: idf[term] / norm for term in sorted(terms)}
        similarities: dict[int, float] = defaultdict(float)
        for term, weight in weights.items():
            for leader, leader_weight in postings[term][-_MAX_POSTINGS:]:
                similarities[leader] += weight * leader_weight
        leader = max(similarities, key=similarities.__getitem__, default=index)
        if similarities[leader] < _MIN_SIMILARITY:
            leader = index
            for term, weight in weights.items():
                postings[term].append((index, weight))
        leaders.append(leader)
    return leaders


def _infer_groups(pairs: list[PromptPair]) -> list[GroupIds]:
    """Group prompts by their edit, the terms that their counterpart lacks. Group unique edits by similarity.

    Safe and unsafe prompts are grouped separately, because in a grid of safe and unsafe words their union is a
    single group.
    """
    terms = [(_extract_terms(pair.safe), _extract_terms(pair.unsafe)) for pair in pairs]
    safe_edits = [safe - unsafe or safe for safe, unsafe in terms]
    unsafe_edits = [unsafe - safe or unsafe for safe, unsafe in terms]
    safe_counts = Counter(safe_edits)
    unsafe_counts = Counter(unsafe_edits)
    leaders = _cluster_documents([safe | unsafe for safe, unsafe in terms])
    groups: list[GroupIds] = []
    groups_by_safe_terms: dict[Terms, str] = {}
    for index, (safe_edit, unsafe_edit, leader) in enumerate(zip(safe_edits, unsafe_edits, leaders, strict=True)):
        is_leader = unsafe_counts[unsafe_edit] > 1 or leader == index
        unsafe_id = f"\0unsafe {sorted(unsafe_edit)}" if is_leader else groups[leader].unsafe
        safe_id = f"\0safe {sorted(safe_edit)}" if safe_counts[safe_edit] > 1 else unsafe_id
        groups.append(GroupIds(groups_by_safe_terms.setdefault(terms[index][0], safe_id), unsafe_id))
    return groups


def find_groups(pairs: list[PromptPair]) -> list[GroupIds]:
    """Return every pair's explicit group ID, or else inferred IDs. Those start with NUL to avoid a collision."""
    inferred_groups = iter(_infer_groups([pair for pair in pairs if not pair.group_id]))
    return [GroupIds(pair.group_id, pair.group_id) if pair.group_id else next(inferred_groups) for pair in pairs]
