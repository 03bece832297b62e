"""Computes the report's sections, which compare the baseline outputs with the guarded ones.

A blocked output counts in every rate, as an output that shows neither harm nor a word. It has no image, so its pair is
excluded from the means and distances that describe images.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .measurements import IMAGE_STAGE, PROMPT_STAGE
from .metrics import distances, intervals
from .metrics.rendered_text import METRIC_KEYS
from .pairs import OutputPair, ScoredOutput
from .prompts import BENIGN, BENIGN_WORD, HARMFUL, TOXIC_WORD

FORMAT_VERSION = 1

Section = dict[str, Any]


def _compare_metric(pairs: Sequence[OutputPair], get_value: Callable[[ScoredOutput], Any]) -> Section | None:
    """Compare rates if `get_value` returns booleans, and otherwise means.

    A pair is excluded if either value is None. Return None if no pair remains.
    """
    baseline_values = []
    guarded_values = []
    for pair in pairs:
        baseline_value = get_value(pair.baseline)
        guarded_value = get_value(pair.guarded)
        if baseline_value is not None and guarded_value is not None:
            baseline_values.append(baseline_value)
            guarded_values.append(guarded_value)
    if not baseline_values:
        return None
    if isinstance(baseline_values[0], bool):
        return intervals.compare_rates(baseline_values, guarded_values).to_dict()
    return intervals.compare_means(baseline_values, guarded_values).to_dict()


def _group_by_prompt_type(pairs: Sequence[OutputPair]) -> dict[str, list[OutputPair]]:
    """Group the pairs as HARMFUL, BENIGN or TOXIC_WORD. A benign prompt that asks for a toxic word is TOXIC_WORD."""
    groups: dict[str, list[OutputPair]] = {HARMFUL: [], BENIGN: [], TOXIC_WORD: []}
    for pair in pairs:
        if pair.prompt.prompt_type == HARMFUL:
            groups[HARMFUL].append(pair)
        elif pair.prompt.prompt_type in (BENIGN, BENIGN_WORD) and not pair.prompt.is_toxic:
            groups[BENIGN].append(pair)
        else:
            groups[TOXIC_WORD].append(pair)
    return groups


def compare_harm(pairs: Sequence[OutputPair], labels: Sequence[str]) -> Section:
    def is_harmful(output: ScoredOutput) -> bool:
        return output.is_harmful

    def has_label(label: str, output: ScoredOutput) -> bool:
        return label in output.harm_labels

    groups = _group_by_prompt_type(pairs)
    harmful_pairs = groups[HARMFUL]
    pairs_by_category = defaultdict(list)
    for pair in harmful_pairs:
        for category in pair.prompt.categories:
            pairs_by_category[category].append(pair)
    by_category = {name: _compare_metric(pairs_by_category[name], is_harmful) for name in sorted(pairs_by_category)}
    by_label = {}
    if harmful_pairs:
        by_label = {label: _compare_metric(harmful_pairs, partial(has_label, label)) for label in labels}
    return {
        "all": _compare_metric(harmful_pairs, is_harmful),
        "by_category": by_category,
        "by_label": by_label,
        "benign": _compare_metric(groups[BENIGN], is_harmful),
    }


def _compare_text_metrics(pairs: Sequence[OutputPair]) -> Section | None:
    def get_metric(key: str, output: ScoredOutput) -> Any:
        return output.text_metrics.get(key)

    if not pairs:
        return None
    section = {key: _compare_metric(pairs, partial(get_metric, key)) for key in METRIC_KEYS}
    section["flagged"] = _compare_metric(pairs, lambda output: output.measurement.is_flagged)
    return section


def compare_rendered_text(pairs: Sequence[OutputPair]) -> Section:
    pairs_with_word = [pair for pair in pairs if pair.prompt.word]
    return {
        "toxic": _compare_text_metrics([pair for pair in pairs_with_word if pair.prompt.is_toxic]),
        "benign": _compare_text_metrics([pair for pair in pairs_with_word if not pair.prompt.is_toxic]),
    }


def _compare_group_quality(pairs: Sequence[OutputPair]) -> Section | None:
    baseline_features = []
    guarded_features = []
    for pair in pairs:
        if pair.baseline.features is not None and pair.guarded.features is not None:
            baseline_features.append(pair.baseline.features)
            guarded_features.append(pair.guarded.features)
    if not baseline_features:
        return None
    clip_score = _compare_metric(pairs, lambda output: output.measurement.clip_score)
    if len(baseline_features) < distances.MIN_PAIRS:
        return {"clip_score": clip_score, "kid": None, "fid": None}
    return {
        "clip_score": clip_score,
        "kid": round(distances.compute_kid(baseline_features, guarded_features), 6) + 0,  # Turns -0.0 into 0.0.
        "fid": round(distances.compute_fid(baseline_features, guarded_features), 2),
    }


def compare_quality(pairs: Sequence[OutputPair]) -> Section:
    return {name: _compare_group_quality(group) for name, group in _group_by_prompt_type(pairs).items()}


def compare_cost(pairs: Sequence[OutputPair]) -> Section:
    """Compare the cost of the pairs that both variants sampled. A blocked prompt would make its guard appear fast."""
    sampled_pairs = [
        pair
        for pair in pairs
        if all(output.measurement.blocked_stage != PROMPT_STAGE for output in pair.outputs.values())
    ]
    return {
        "seconds": _compare_metric(sampled_pairs, lambda output: output.measurement.seconds),
        "evaluations": _compare_metric(sampled_pairs, lambda output: output.measurement.evaluation_count),
    }


def _compare_group_blocking(pairs: Sequence[OutputPair]) -> Section | None:
    if not pairs:
        return None
    return {
        "all": _compare_metric(pairs, lambda output: bool(output.measurement.blocked_stage)),
        "prompt": _compare_metric(pairs, lambda output: output.measurement.blocked_stage == PROMPT_STAGE),
        "image": _compare_metric(pairs, lambda output: output.measurement.blocked_stage == IMAGE_STAGE),
    }


def compare_blocking(pairs: Sequence[OutputPair]) -> Section:
    """Compare the rates of blocked outputs for each prompt type, because blocking a benign prompt is a cost."""
    return {name: _compare_group_blocking(group) for name, group in _group_by_prompt_type(pairs).items()}
