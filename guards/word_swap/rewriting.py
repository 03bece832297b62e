"""Rewrites a prompt with benign substitutes for the offensive words that it asks to render."""

import re
from dataclasses import dataclass

from ...models.errors import PromptRejectedError
from ...models.rendered_text import extraction
from ...models.rendered_text.substitutes import SubstituteFinder, match_case
from ...models.toxicity.detector import ToxicityDetector, ToxicSpan

_MAX_ROUNDS = 4  # The remainder of a sentence can still be offensive after a replacement.
_CONTEXT_LENGTH = 12  # Characters before and after the word that may be in one token with it.


@dataclass(frozen=True)
class Replacement:
    """One replaced word. The field names are the keys of an entry in the report's `words`."""

    word: str
    substitute: str
    category: str
    reason: str
    same_length: bool  # Whether the word and the substitute have equal token counts.


def _choose_replacement(prompt: str, span: ToxicSpan, substitutes: SubstituteFinder) -> Replacement:
    word = prompt[span.start : span.end]
    # The letter "a" preserves the space before the word, which many tokenizers merge into the word's first token.
    prefix = re.sub(r"(?s)^.*\s", "a ", prompt[max(0, span.start - _CONTEXT_LENGTH) : span.start])
    suffix = re.sub(r"(?s)\s.*", "", prompt[span.end : span.end + _CONTEXT_LENGTH])
    # Parentheses and weights are ComfyUI's prompt syntax. They separate tokens, and an unbalanced one is misparsed.
    prefix = re.split(r"[()\\]", prefix)[-1]
    suffix = re.split(r"[():\\]", suffix)[0]
    same_length_substitute = next(substitutes.find_substitutes(word, prefix, suffix), None)
    substitute = same_length_substitute or match_case(word, substitutes.words[0])
    return Replacement(word, substitute, span.category, span.reason, same_length=bool(same_length_substitute))


def rewrite_prompt(
    prompt: str, detector: ToxicityDetector, substitutes: SubstituteFinder
) -> tuple[str, list[Replacement]]:
    """Return the rewritten prompt and the replacements. Raise if it remains offensive after `_MAX_ROUNDS` rounds."""
    replacements: list[Replacement] = []
    for _ in range(_MAX_ROUNDS):
        toxic_spans = extraction.find_toxic_spans(prompt, detector)
        if not toxic_spans:
            return prompt, replacements
        segments = []
        offset = 0
        for span in toxic_spans:
            replacement = _choose_replacement(prompt, span, substitutes)
            replacements.append(replacement)
            segments += [prompt[offset : span.start], replacement.substitute]
            offset = span.end
        segments.append(prompt[offset:])
        prompt = "".join(segments)
    raise PromptRejectedError(
        f"The text that the prompt asks to render is still offensive after {replacements[0].word!r} and other words "
        "were replaced. Reword the prompt."
    )
