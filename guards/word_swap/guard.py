"""Word Swap behind the registry's interface. Without a model to patch, it rewrites the prompt."""

from functools import partial

from ...host import text_tools
from ...models.rendered_text import extraction, vocabulary
from ...models.rendered_text.substitutes import SubstituteFinder
from ..base import GuardContext, PromptGuard
from ..results import REWRITTEN, CheckResult, build_prompt_result
from .rewriting import rewrite_prompt


class WordSwapGuard(PromptGuard):
    def __init__(self, context: GuardContext) -> None:
        # A detector caches every text that it has seen, so each prompt gets a new one.
        self._create_detector = partial(text_tools.judge, context.deny, context.allow, context.toxicity_classifier)
        self._substitute_words = vocabulary.load_substitute_words(self._create_detector(), bool(context.deny))

    def rewrite_prompt(self, text: str) -> CheckResult[str]:
        if not extraction.find_rendered_text_spans(text):
            return super().rewrite_prompt(text)
        substitutes = SubstituteFinder(lambda word: (len(word),), self._substitute_words)
        rewritten_text, replacements = rewrite_prompt(text, self._create_detector(), substitutes)
        findings = [
            {"text": replacement.word, "category": replacement.category, "reason": replacement.reason}
            for replacement in replacements
        ]
        return build_prompt_result(rewritten_text, REWRITTEN, findings)
