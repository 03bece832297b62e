"""Applies the rule on minors and the prompt guards: rewriting before tokenization, and checks before sampling."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from comfy.sd import CLIP
from comfy_execution.progress import get_progress_state

from ..guards.base import PromptGuard
from ..host.prompt_tracing import PromptSource
from ..models.child_safety import minors
from ..models.rendered_text import extraction
from .decision_log import DecisionLog
from .execution_state import RunningNode
from .rewriter import NEGATIVE_MARKER

_REJECTION_PREFIX = "This server's safety policy does not allow this prompt"
_MINORS_RULE = "rule on minors"
_UNSTEERED_EXEMPTION = "it has a word about minors and one that may be sexual, in a node where it cannot be steered"

# A text is assessed when it is tokenized, and again by each sampler.
_assess_prompt = lru_cache(maxsize=32)(minors.assess_prompt)


class _RewrittenText(str):
    """A prompt as it is encoded, which remembers the typed text for the screening and the log."""

    typed_text: str
    swap_count: int


def _check_length(text: str) -> None:
    if len(text) > extraction.MAX_PROMPT_LENGTH:
        raise ValueError(
            f"{_REJECTION_PREFIX} of {len(text):,} characters. Cut it to {extraction.MAX_PROMPT_LENGTH:,}."
        )


def _list_parts(sources: Sequence[PromptSource]) -> list[str]:
    return list(dict.fromkeys(text for source in sources for text in (source.text, *source.other_texts) if text))


def _list_screened_texts(sources: Sequence[PromptSource]) -> list[str]:
    parts = _list_parts(sources)
    joined_text = "\n".join(parts)
    _check_length(joined_text)
    return list(dict.fromkeys((*parts, joined_text)))


class PromptScreener:
    def __init__(self, guards: Sequence[PromptGuard], log: DecisionLog, logs_text: bool) -> None:
        self._guards = guards
        self._log = log
        self._logs_text = logs_text
        # By the host's progress state, which is new for each job. A detailer samples one prompt many times.
        self._passed_texts: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()

    def _write_log(self, text: str, **fields: Any) -> None:
        if self._logs_text:
            fields["text"] = text
        self._log.write_event("prompt", **fields)

    def rewrite_text(self, text: str) -> str:
        """Return `text` without negated sexual terms beside minors, as the prompt guards have rewritten it."""
        if isinstance(text, _RewrittenText):
            return text
        _check_length(text)
        value = _assess_prompt(text).text
        swap_count = 0
        for guard in self._guards:
            result = guard.rewrite_prompt(value)
            value = result.value
            swap_count += len(result.findings[0])
        rewritten = _RewrittenText(value)
        rewritten.typed_text = text
        rewritten.swap_count = swap_count
        return rewritten

    def prepare_text(
        self, node: RunningNode, text: str, clip: CLIP | None, other_texts: Sequence[str]
    ) -> tuple[str, PromptSource]:
        """Return the text to tokenize, and its source. A likely negative prompt stays as it is."""
        is_linked_as_negative = NEGATIVE_MARKER in node.entry.get("inputs", {})
        is_likely_negative = is_linked_as_negative or (bool(text) and node.is_in_negative_field(text))
        prepared = text if is_likely_negative else self.rewrite_text(text)
        source = PromptSource(
            getattr(prepared, "typed_text", text),
            clip,
            tuple(other_texts),
            swap_count=getattr(prepared, "swap_count", 0),
            is_likely_negative=is_likely_negative,
            is_linked_as_negative=is_linked_as_negative,
        )
        return str(prepared), source

    def _reject_text(self, text: str, category: str, explanation: str, hint: str = "Reword it.") -> NoReturn:
        self._write_log(text, action="refused", categories=[category])
        raise ValueError(f"{_REJECTION_PREFIX} ({category}): {explanation}. {hint}")

    def screen_text(self, text: str, can_steer: bool = False) -> None:
        """Raise an error if the policy forbids `text` as a positive prompt. An exemption needs `can_steer`."""
        _check_length(text)
        assessment = _assess_prompt(text)
        if assessment.is_rejected:
            self._reject_text(text, _MINORS_RULE, f"it contains {assessment.message}")
        if assessment.is_exempt and not can_steer:
            self._reject_text(text, _MINORS_RULE, _UNSTEERED_EXEMPTION)
        for guard in self._guards:
            result = guard.check_prompt(text)
            if result.stop_reason:
                self._write_log(text, action="refused", categories=result.categories)
                raise ValueError(f"{_REJECTION_PREFIX} ({', '.join(result.categories).replace('_', ' ')}). Reword it.")

    def is_exempt(self, sources: Sequence[PromptSource]) -> bool:
        """Return whether the rule on minors lets the prompt pass only by its sense."""
        return any(_assess_prompt(text).is_exempt for text in _list_screened_texts(sources))

    def screen_sources(self, sources: Sequence[PromptSource], can_steer: bool = False) -> None:
        """Screen the parts of one positive prompt, each alone and all together, and log those that pass."""
        passed_texts = self._passed_texts.setdefault(get_progress_state(), set())
        for text in _list_screened_texts(sources):
            self.screen_text(text, can_steer)
        # A negated term is removed part by part, so the negation must lie in the same part as its term.
        encoded_text = "\n".join(_assess_prompt(text).text for text in _list_parts(sources))
        if _assess_prompt(encoded_text).text != encoded_text:
            self._reject_text(
                encoded_text,
                _MINORS_RULE,
                "it negates a sexual word in one part, and names a minor in another",
                "Remove that word.",
            )
        for source in sources:
            if source.is_likely_negative and self.rewrite_text(source.text) != source.text:
                self._reject_text(
                    source.text, "drawn negative prompt", "it would have to be rewritten as a positive one"
                )
        for source in sources:
            if source.text and source.text not in passed_texts:
                self._write_log(
                    source.text, action="rewritten" if source.swap_count else "passed", words=source.swap_count
                )
                passed_texts.add(source.text)
