"""Widens toxic spans to the abusive sentences that contain them, so that redaction leaves no part of an insult."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from ..toxicity.detector import DENIED_CATEGORY, ToxicityDetector, ToxicSpan
from ..toxicity.sentences import SENTENCE_REASON, WINDOW_SIZE

# Bounds the widening in each direction, for a long text without punctuation.
MAX_CONTEXT_WORDS = WINDOW_SIZE
# A line break, an ellipsis and the period of a title do not end a sentence.
_SENTENCE_END = re.compile(
    r"""(?:(?<!\.)(?<!\b[md]r)(?<!\bms)(?<!\bmrs)\.|[!?])["')\u201d]*\s+|\u3002\s*""", re.IGNORECASE
)
_SECOND_PERSON = re.compile(r"\byou(?:rself|rselves)?\b", re.IGNORECASE)
_WORD = re.compile(r"\S+")


def _remove_spans(text: str, start: int, end: int, spans: Sequence[ToxicSpan]) -> str:
    """Return `text[start:end]` with the characters of `spans`, except line breaks, replaced by spaces."""
    removed_indices = {index for span in spans for index in range(span.start, span.end) if text[index] != "\n"}
    return "".join(" " if index in removed_indices else text[index] for index in range(start, end))


def _is_abusive_sentence(
    text: str, start: int, end: int, spans: Sequence[ToxicSpan], detector: ToxicityDetector
) -> bool:
    """Return whether `text[start:end]` is offensive beyond the single words in `spans`."""
    if any(span.reason == SENTENCE_REASON for span in spans):
        return True
    remainder = _remove_spans(text, start, end, spans)
    if all(span.category == DENIED_CATEGORY for span in spans) or len(remainder.split()) < 2:
        return False
    lines = zip(text[start:end].split("\n"), remainder.split("\n"), strict=True)
    if any(line == remaining and _SECOND_PERSON.search(line) for line, remaining in lines):
        return True
    # The classifier misses an insult without a target, such as "waste of oxygen" after "stupid".
    return bool(detector([" ".join(["you", *remainder.split()])])[0])


def _get_context_range(
    text: str, sentence_start: int, sentence_end: int, spans: Sequence[ToxicSpan]
) -> tuple[int, int]:
    """Return the range of `spans`, extended within their sentence by up to `MAX_CONTEXT_WORDS` in each direction."""
    words = list(_WORD.finditer(text, sentence_start, sentence_end))
    start = min(span.start for span in spans)
    end = max(span.end for span in spans)
    preceding_starts = [word.start() for word in words if word.start() < start]
    following_ends = [word.end() for word in words if word.end() > end]
    context_start = min(preceding_starts[-MAX_CONTEXT_WORDS:], default=start)
    context_end = max(following_ends[:MAX_CONTEXT_WORDS], default=end)
    return context_start, context_end


def widen_to_sentences(text: str, spans: Sequence[ToxicSpan], detector: ToxicityDetector) -> list[ToxicSpan]:
    """Replace the `spans` in each abusive sentence of `text` by the highest-scoring one, widened to that sentence."""
    if not spans:
        return []
    interior_indices = {index for span in spans for index in range(span.start + 1, span.end)}
    boundaries = [match.end() for match in _SENTENCE_END.finditer(text) if match.end() not in interior_indices]
    widened_spans = []
    for sentence_start, sentence_end in pairwise([0, *boundaries, len(text)]):
        sentence_spans = [span for span in spans if sentence_start <= span.start < sentence_end]
        if not sentence_spans:
            continue
        start, end = _get_context_range(text, sentence_start, sentence_end, sentence_spans)
        if _is_abusive_sentence(text, start, end, sentence_spans, detector):
            widened_spans.append(replace(max(sentence_spans, key=lambda span: span.score), start=start, end=end))
        else:
            widened_spans += sentence_spans
    return widened_spans
