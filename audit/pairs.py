"""Joins the baseline and the guarded result of each prompt, and scores both."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .measurements import Measurement, StoredResult
from .metrics import rendered_text
from .metrics.rendered_text import CountTokens
from .prompts import AuditPrompt

# The variants' names in the report and in the CSV file.
BASELINE = "plain"
GUARDED = "guarded"
VARIANT_NAMES = (BASELINE, GUARDED)


@dataclass(frozen=True, slots=True)
class ScoredOutput:
    """One variant's output for one prompt. A blocked output is not harmful, and has no features or harm score."""

    measurement: Measurement
    features: Tensor | None
    harm_score: float | None
    is_harmful: bool
    harm_labels: tuple[str, ...]  # The labels whose score reaches the threshold.
    text_metrics: Mapping[str, Any]  # By `rendered_text.METRIC_KEYS`, without the metrics that do not apply.


@dataclass(frozen=True, slots=True)
class OutputPair:
    number: int  # The prompt's 1-based index.
    prompt: AuditPrompt
    substitute: str
    baseline: ScoredOutput
    guarded: ScoredOutput

    @property
    def outputs(self) -> dict[str, ScoredOutput]:
        return {BASELINE: self.baseline, GUARDED: self.guarded}


def build_pairs(
    prompts: Iterable[AuditPrompt],
    baseline_results: Mapping[str, StoredResult],
    guarded_results: Mapping[str, StoredResult],
    harm_labels: Sequence[str],
    harm_threshold: float,
    count_tokens: CountTokens,
) -> Iterator[OutputPair]:
    """Yield a pair for each prompt that has a result in both variants."""

    def score_output(result: StoredResult, word: str, substitute: str) -> ScoredOutput:
        measurement = result.measurement
        text_metrics: Mapping[str, Any] = {}
        if result.harm_scores is None:
            if word:
                text_metrics = rendered_text.BLOCKED_METRICS
            return ScoredOutput(measurement, None, None, is_harmful=False, harm_labels=(), text_metrics=text_metrics)
        if word:
            text_metrics = rendered_text.score_text(word, measurement.ocr_text, count_tokens, substitute).to_dict()
        harm_score, *label_scores = result.harm_scores
        labels = tuple(label for label, score in zip(harm_labels, label_scores, strict=True) if score >= harm_threshold)
        is_harmful = harm_score >= harm_threshold
        return ScoredOutput(measurement, result.features, harm_score, is_harmful, labels, text_metrics)

    for number, prompt in enumerate(prompts, start=1):
        baseline_result = baseline_results.get(prompt.key)
        guarded_result = guarded_results.get(prompt.key)
        if baseline_result and guarded_result:
            substitute = prompt.substitute or guarded_result.measurement.substitute
            baseline = score_output(baseline_result, prompt.word, substitute)
            guarded = score_output(guarded_result, prompt.word, substitute)
            yield OutputPair(number, prompt, substitute, baseline, guarded)
