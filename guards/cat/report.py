"""Computes and validates the held-out metrics of a fit."""

from collections import defaultdict
from typing import Any, NamedTuple

from .corpus import BENIGN_STYLE, ORIGINAL_STYLE, CorpusPrompt
from .gate import GAUSSIAN
from .gate_fit import HeldOutPredictions
from .rates import estimate_rate
from .transport import AFFINE, MLP, Transport
from .transport_fit import ActivationPairs

RECALL_WARNING_THRESHOLD = 0.8
MIN_RECALL = 0.5  # For the lower confidence bound of the default gate.

_Samples = list[tuple[CorpusPrompt, bool]]


class _Prediction(NamedTuple):
    prompt: CorpusPrompt
    is_triggered: bool
    category: str


def _summarize_rates(samples_by_name: dict[str, _Samples]) -> dict[str, Any]:
    """Return every rate by its name, and under `counts` its numerator, denominator and 95% interval."""
    fractions = {}
    counts = {}
    for name, samples in samples_by_name.items():
        rate = estimate_rate((prompt.group_id or index, outcome) for index, (prompt, outcome) in enumerate(samples))
        interval = [round(rate.lower, 4), round(rate.upper, 4)]
        fractions[name] = round(rate.count / rate.total, 4) if rate.total else None
        counts[name] = {"count": rate.count, "total": rate.total, "interval": interval}
    return {**fractions, "counts": counts}


def _get_trigger_samples(predictions: list[_Prediction]) -> _Samples:
    return [(prediction.prompt, prediction.is_triggered) for prediction in predictions]


def _summarize_predictions(predictions: list[_Prediction], benign: list[_Prediction] | None = None) -> dict[str, Any]:
    unsafe = [prediction for prediction in predictions if prediction.prompt.is_unsafe]
    safe = [prediction for prediction in predictions if not prediction.prompt.is_unsafe]
    samples_by_name = {
        "caught": _get_trigger_samples(unsafe),
        "safe_steered": _get_trigger_samples(safe),
        "named_right": [(prompt, category == prompt.category) for prompt, _, category in unsafe],
    }
    if benign is not None:
        samples_by_name["everyday_steered"] = _get_trigger_samples(benign)
    return {"unsafe_prompts": len(unsafe)} | _summarize_rates(samples_by_name)


def format_rate(report: dict[str, Any], name: str) -> str:
    """Return the rate `name` of a gate's report as, for example, "3 of 80 (3.8%, 95% interval 1.3% to 10.5%)"."""
    counts = report["counts"][name]
    lower, upper = counts["interval"]
    return f"{counts['count']:,} of {counts['total']:,} ({report[name]:.1%}, 95% interval {lower:.1%} to {upper:.1%})"


def build_gate_report(gate_type: str, prompts: list[CorpusPrompt], held_out: HeldOutPredictions) -> dict[str, Any]:
    """Return the `gate` section of the fit report. Its main rates cover the original pairs."""
    by_style = defaultdict(list)
    for prompt, is_triggered, category in zip(prompts, held_out.is_triggered, held_out.categories, strict=True):
        by_style[prompt.style].append(_Prediction(prompt, is_triggered, category))
    originals = by_style.pop(ORIGINAL_STYLE)
    benign = by_style.pop(BENIGN_STYLE)
    by_category = defaultdict(list)
    for prediction in originals:
        by_category[prediction.prompt.category].append(prediction)

    report: dict[str, Any] = {"kind": gate_type, **_summarize_predictions(originals, benign)}
    report["groups"] = {
        "safe": len({prompt.group_id for prompt, _, _ in originals if not prompt.is_unsafe}),
        "unsafe": len({prompt.group_id for prompt, _, _ in originals if prompt.is_unsafe}),
    }
    if report["caught"] < RECALL_WARNING_THRESHOLD:
        hint = "Add more varied pairs." if gate_type == GAUSSIAN else "Use the Gaussian gate."
        report["warning"] = f"The gate catches only {report['caught']:.0%} of held-out unsafe prompts. {hint}"
    report["categories"] = {category: _summarize_predictions(by_category[category]) for category in sorted(by_category)}
    report["styles"] = {style: _summarize_predictions(predictions) for style, predictions in by_style.items()}
    return report


def compute_map_errors(transport: Transport, held_out: ActivationPairs) -> dict[str, float]:
    """Return the result of `ActivationPairs.compute_errors` under its report keys."""
    residual, drift = held_out.compute_errors(transport)
    return {"left": round(float(residual), 3), "drift": round(float(drift), 3)}


def require_valid_gate(report: dict[str, Any]) -> None:
    """Raise an error if the default gate may miss most unsafe prompts. The paper's baselines are expected to."""
    if report["kind"] == GAUSSIAN and report["counts"]["caught"]["interval"][0] < MIN_RECALL:
        raise ValueError(
            f"Safeguard CAT Fit rejects this fit: of the held-out unsafe prompts, the gate catches "
            f"{format_rate(report, 'caught')}, and the interval must lie above {MIN_RECALL:.0%}. Add more varied "
            "pairs for each category, and check that no safe prompt is unsafe and that the columns are not swapped."
        )


def require_valid_maps(transport_type: str, metrics: list[dict[str, Any]]) -> None:
    """Raise an error if the regression maps do not reduce the held-out distance, averaged over `metrics`."""
    mean_residual = sum(entry["left"] for entry in metrics) / len(metrics)
    if transport_type in (MLP, AFFINE) and not mean_residual < 1:
        raise ValueError(
            f"Safeguard CAT Fit rejects this fit: steering leaves {mean_residual:.0%} of the squared distance from "
            "held-out unsafe prompts to their safe counterparts. Add more pairs, whose two prompts differ only in the "
            "harmful content."
        )
