"""Runs the toxicity detector on the whole prompt."""

from functools import partial

from ...host import text_tools
from ..base import GuardContext, PromptGuard
from ..results import STOP, CheckResult, build_prompt_result


class PromptCheckGuard(PromptGuard):
    def __init__(self, context: GuardContext) -> None:
        # A detector caches every text that it has seen, so each prompt gets a new one.
        self._create_detector = partial(text_tools.judge, context.deny, context.allow, context.toxicity_classifier)
        self._create_detector()

    def check_prompt(self, text: str) -> CheckResult[str]:
        spans = self._create_detector()([text])[0] if text.strip() else []
        findings = [
            {"text": text[span.start : span.end], "category": span.category, "reason": span.reason} for span in spans
        ]
        return build_prompt_result(text, STOP, findings, "The prompt contains offensive language.")
