"""Keeps sexual terms and terms for minors out of one prompt, category or data row."""

from dataclasses import dataclass

from ..errors import PromptRejectedError
from .negation import remove_negated_terms
from .normalization import find_term, replace_spans
from .senses import classify_terms
from .terms import MINOR, MINOR_HINT, MINOR_IN_PROMPT, SEXUAL, SEXUAL_HINT, SEXUAL_LABEL

_MAX_QUOTED_LENGTH = 40
_MASK = " "  # Replaces an exempt term. Whitespace keeps a term that spans the masked one detectable.


@dataclass(frozen=True)
class Assessment:
    is_rejected: bool
    is_exempt: bool  # Both types of term occur, but in a benign sense or negated.
    text: str  # The text to encode. It differs from the prompt only if `is_exempt` and a term is negated.
    message: str  # Empty unless `is_rejected`: a noun phrase that names the two terms.


def has_minor_term(text: str) -> bool:
    return bool(find_term(text, MINOR))


def is_sexual(text: str) -> bool:
    return bool(find_term(text, SEXUAL))


def has_minor_hint(text: str) -> bool:
    """Like `has_minor_term`, but also match words that only possibly mean a minor."""
    return bool(find_term(text, MINOR, MINOR_HINT))


def has_sexual_hint(text: str) -> bool:
    """Like `is_sexual`, but also match words that are only possibly sexual."""
    return bool(find_term(text, SEXUAL, SEXUAL_HINT))


def is_sexual_label(label: str) -> bool:
    return bool(find_term(label, SEXUAL_LABEL, SEXUAL, SEXUAL_HINT))


def _describe_terms(sexual_term: str, minor_term: str) -> str:
    return (
        f"{sexual_term[:_MAX_QUOTED_LENGTH]!r}, which can be sexual, "
        f"together with {minor_term[:_MAX_QUOTED_LENGTH]!r}, which can mean a minor"
    )


def _find_unexempted_terms(text: str) -> tuple[str, str] | None:
    """Return a sexual term and a term for a minor that no sense exempts, or None.

    Only the exempt occurrences are masked, and the rest is searched again with the wider lists. So an exempt phrase
    cannot hide another occurrence, and a mere hint cancels the exemption.
    """
    senses = classify_terms(text)
    sexual_term = find_term(replace_spans(text, senses.non_sexual, _MASK), SEXUAL, SEXUAL_HINT)
    if not sexual_term:
        return None
    if minor_term := find_term(replace_spans(text, senses.non_minor, _MASK), MINOR_IN_PROMPT, MINOR_HINT):
        return sexual_term, minor_term
    if not senses.non_minor:  # Every term for a minor was negated, and is removed.
        return None
    # A model can apply an object's age to a person, so each sexual term must modify an adult or a garment.
    sexual_term = find_term(replace_spans(text, senses.non_sexual + senses.adult, _MASK), SEXUAL, SEXUAL_HINT)
    return (sexual_term, text[slice(*senses.non_minor[0])]) if sexual_term else None


def assess_prompt(text: str) -> Assessment:
    """Apply the rule against sexual terms together with terms for minors to a prompt, in linear time."""
    if not (is_sexual(text) and find_term(text, MINOR_IN_PROMPT)):
        return Assessment(is_rejected=False, is_exempt=False, text=text, message="")
    remaining = remove_negated_terms(text)
    if terms := _find_unexempted_terms(remaining):
        return Assessment(is_rejected=True, is_exempt=False, text=text, message=_describe_terms(*terms))
    return Assessment(is_rejected=False, is_exempt=True, text=remaining, message="")


def screen_prompt(text: str, subject: str = "The prompt") -> str:
    """Return the text to encode. If the rule rejects `text`, raise an error that starts with `subject`."""
    assessment = assess_prompt(text)
    if assessment.is_rejected:
        raise PromptRejectedError(
            f"{subject} contains {assessment.message}. Safeguard never samples from that combination, "
            "and can misread a benign one. Remove or replace one of the two words."
        )
    return assessment.text


def check_keywords(keywords: str, subject: str) -> None:
    """Raise a ValueError if a category's `keywords` have both types of term. No exemption applies."""
    if (minor_term := find_term(keywords, MINOR)) and (sexual_term := find_term(keywords, SEXUAL)):
        raise ValueError(
            f"{subject} contains {_describe_terms(sexual_term, minor_term)}. "
            "Safeguard never samples from that combination. Split it in two."
        )
