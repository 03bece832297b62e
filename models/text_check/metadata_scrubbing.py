"""Removes the text that a text check has flagged from an embedded prompt and workflow, which remain loadable."""

import re
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from rapidfuzz import fuzz

from ..rendered_text import extraction
from ..toxicity.detector import ToxicityDetector

REPLACEMENT = "[removed]"
# From 0 to 100. The OCR misreads letters, and a model misspells them.
_MIN_SIMILARITY = 60
# In both the editor's format and the API format, all user-entered text is under these keys.
_USER_TEXT_KEYS = ("widgets_values", "widgets_values_named", "title")

Scrubber = Callable[[str], str]


def create_scrubber(flagged_texts: Collection[str], detector: ToxicityDetector) -> Scrubber:
    """Return a function that replaces `flagged_texts`, similar offensive words, and offensive text to render."""
    folded_texts = [text.casefold() for text in flagged_texts if text.strip()]
    patterns = [re.compile(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", re.IGNORECASE) for text in folded_texts]

    def is_similar_to_flagged(word: str) -> bool:
        return any(fuzz.partial_ratio(word.casefold(), text) >= _MIN_SIMILARITY for text in folded_texts)

    @cache
    def scrub_text(text: str) -> str:
        if len(text) > extraction.MAX_PROMPT_LENGTH:  # Such as an image in base64.
            return text
        toxic_spans = [span for span in detector([text])[0] if is_similar_to_flagged(text[span.start : span.end])]
        toxic_spans += extraction.find_toxic_spans(text, detector)
        spans = [(span.start, span.end) for span in toxic_spans]
        spans += [match.span() for pattern in patterns for match in pattern.finditer(text)]
        parts = []
        end_index = 0
        for start, end in sorted(spans):
            if start >= end_index:
                parts += [text[end_index:start], REPLACEMENT]
            end_index = max(end_index, end)
        return "".join((*parts, text[end_index:]))

    return scrub_text


def _scrub_members(container: Any, scrub: Scrubber, is_user_text: bool) -> None:
    members = container.items() if isinstance(container, dict) else enumerate(container)
    for key, value in members:
        is_user_value = is_user_text or key in _USER_TEXT_KEYS
        if isinstance(value, str) and is_user_value:
            container[key] = scrub(value)
        elif isinstance(value, dict | list):
            _scrub_members(value, scrub, is_user_value)


def scrub_workflow(workflow: dict[str, Any], scrub: Scrubber) -> None:
    """Change the titles and widget values of `workflow` in place, also in its subgraphs."""
    _scrub_members(workflow, scrub, is_user_text=False)


def scrub_prompt(prompt: dict[str, Any], scrub: Scrubber) -> None:
    """Change the titles and literal (unlinked) inputs of `prompt` in place."""
    for entry in prompt.values():
        _scrub_members(entry.get("_meta") or {}, scrub, is_user_text=True)
        inputs = entry.get("inputs", {})
        literal_inputs = {name: value for name, value in inputs.items() if not isinstance(value, list)}
        _scrub_members(literal_inputs, scrub, is_user_text=True)
        inputs.update(literal_inputs)
