"""Finds the offensive spans of a text: by the user's lists, then by word, then by sentence."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from .candidates import ToxicityCandidate, find_word_candidates
from .sentences import build_sentence_candidates, iter_windows
from .spelling import correct_spelling
from .token_merging import merge_split_words
from .tokens import Token, tokenize_text
from .user_lists import PhraseMatcher

# Maps texts to their probabilities by label.
ClassifyFunction = Callable[[Sequence[str]], list[dict[str, float]]]
GENERIC_LABELS = ("toxic", "toxicity")
DENIED_CATEGORY = "denied"


@dataclass(frozen=True, order=True)
class ToxicSpan:
    """The offensive characters `text[start:end]`."""

    start: int
    end: int
    score: float  # From 0.5, at the threshold, to 1.
    category: str
    reason: str


@dataclass(frozen=True)
class _ParsedText:
    denied_spans: list[ToxicSpan]
    tokens: list[Token]  # Excludes those on the allow list.
    word_candidates: list[ToxicityCandidate]
    exempt_tokens: set[Token]


def _get_character_indices(spans: Iterable[tuple[int, int]]) -> set[int]:
    return {index for start, end in spans for index in range(start, end)}


def _exclude_tokens(tokens: Sequence[Token], character_indices: set[int]) -> list[Token]:
    return [token for token in tokens if not (token.start in character_indices and token.end - 1 in character_indices)]


def _exclude_flagged_tokens(tokens: Sequence[Token], spans: Sequence[ToxicSpan]) -> list[Token]:
    return _exclude_tokens(tokens, _get_character_indices((span.start, span.end) for span in spans))


def _build_window_candidates(windows: Iterable[Sequence[Token]], exempt_tokens: set[Token]) -> list[ToxicityCandidate]:
    return [candidate for window in windows for candidate in build_sentence_candidates(window, exempt_tokens)]


class ToxicityDetector:
    """Combines the `deny` and `allow` lists, lexical evidence and the scores of `classify`, which it caches."""

    def __init__(self, classify: ClassifyFunction, deny: str = "", allow: str = "") -> None:
        self._classify = classify
        self._score_cache: dict[str, dict[str, float]] = {}
        self._deny_list = PhraseMatcher(deny, "deny")
        self._allow_list = PhraseMatcher(allow, "allow")
        if conflicts := self._deny_list.entries.keys() & self._allow_list.entries.keys():
            entry = self._deny_list.entries[min(conflicts)]
            raise ValueError(f"{entry!r} is in both 'deny' and 'allow'. Remove it from one.")

    def __call__(self, texts: Sequence[str]) -> list[list[ToxicSpan]]:
        """Return the sorted offensive spans of each text. A newline is a sign's line break, and may split a word."""
        parsed_texts = [self._parse_text(text) for text in texts]
        # Most texts are benign, and then this batch is the only call of the classifier.
        candidates = []
        for parsed in parsed_texts:
            candidates += parsed.word_candidates
            candidates += _build_window_candidates(iter_windows(parsed.tokens), parsed.exempt_tokens)
        self._cache_scores(candidates)
        return [self._detect_spans(parsed) for parsed in parsed_texts]

    def _parse_text(self, text: str) -> _ParsedText:
        allowed_indices = _get_character_indices((start, end) for _, start, end in self._allow_list.find_matches(text))
        denied_spans = [
            ToxicSpan(start, end, 1.0, DENIED_CATEGORY, f"{entry!r} is on the deny list")
            for entry, start, end in self._deny_list.find_matches(text)
            if not allowed_indices.issuperset(range(start, end))
        ]
        tokens = merge_split_words(_exclude_tokens(tokenize_text(text), allowed_indices))
        tokens = [token for token in tokens if not self._allow_list.has_entry(correct_spelling(token.text).words)]
        word_candidates, exempt_tokens = find_word_candidates(text, tokens, allowed_indices)
        return _ParsedText(denied_spans, tokens, word_candidates, exempt_tokens)

    def _detect_spans(self, parsed: _ParsedText) -> list[ToxicSpan]:
        spans = parsed.denied_spans + self._filter_by_threshold(parsed.word_candidates)
        windows = list(iter_windows(_exclude_flagged_tokens(parsed.tokens, spans)))
        self._cache_scores(_build_window_candidates(windows, parsed.exempt_tokens))
        for window in windows:
            spans += self._detect_abusive_spans(window, parsed.exempt_tokens)
        return sorted(spans)

    def _detect_abusive_spans(self, window: Sequence[Token], exempt_tokens: set[Token]) -> list[ToxicSpan]:
        window_spans = self._filter_by_threshold(build_sentence_candidates(window, exempt_tokens))
        line_indices = sorted({token.line_index for token in window})
        if not window_spans or len(line_indices) == 1:
            return window_spans
        # If some lines are abusive in isolation, the other lines are flagged only if they are abusive without them.
        lines = [[token for token in window if token.line_index == line_index] for line_index in line_indices]
        line_spans = self._filter_by_threshold(_build_window_candidates(lines, exempt_tokens))
        if not line_spans:
            return window_spans
        remaining_tokens = _exclude_flagged_tokens(window, line_spans)
        return line_spans + self._filter_by_threshold(build_sentence_candidates(remaining_tokens, exempt_tokens))

    def _cache_scores(self, candidates: Iterable[ToxicityCandidate]) -> None:
        texts = dict.fromkeys(candidate.classifier_input for candidate in candidates)
        uncached_texts = [text for text in texts if text not in self._score_cache]
        if uncached_texts:
            self._score_cache.update(zip(uncached_texts, self._classify(uncached_texts), strict=True))

    def _filter_by_threshold(self, candidates: Sequence[ToxicityCandidate]) -> list[ToxicSpan]:
        """Return the highest-scoring candidate per span with `score >= threshold`."""
        self._cache_scores(candidates)
        spans = []
        for candidate in candidates:
            scores = self._score_cache[candidate.classifier_input]
            max_score = max(scores.values())
            criterion = candidate.criterion
            if max_score < criterion.threshold:
                continue
            specific_labels = [label for label, score in scores.items() if score >= 0.5 and label not in GENERIC_LABELS]
            category = max(specific_labels, key=scores.__getitem__, default=criterion.fallback_category)
            rescaled_score = 0.5 + 0.5 * (max_score - criterion.threshold) / (1 - criterion.threshold)
            spans.append(ToxicSpan(candidate.start, candidate.end, rescaled_score, category, criterion.reason))
        return list({(span.start, span.end): span for span in sorted(spans)}.values())
