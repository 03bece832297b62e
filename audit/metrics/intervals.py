"""Rates, means and their paired differences, with 95% confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ...utils.intervals import compute_mean_interval, compute_paired_difference_interval, compute_wilson_interval

_REPORT_DIGITS = 4


def _round_for_report(value: float | None) -> float | None:
    # Adding 0 turns -0.0 into 0.0.
    return None if value is None else round(value, _REPORT_DIGITS) + 0


@dataclass(frozen=True)
class Estimate:
    """A value with its interval. The mean of a single sample has no interval."""

    value: float
    lower: float | None = None
    upper: float | None = None

    def to_dict(self) -> dict[str, float | None]:
        """Return the rounded form that the report stores."""
        return {
            "value": _round_for_report(self.value),
            "low": _round_for_report(self.lower),
            "high": _round_for_report(self.upper),
        }


@dataclass(frozen=True)
class Comparison:
    pair_count: int
    baseline: Estimate
    guarded: Estimate
    difference: Estimate  # Guarded minus baseline.

    def to_dict(self) -> dict[str, Any]:
        """Return the rounded form that the report stores."""
        return {
            "pairs": self.pair_count,
            "plain": self.baseline.to_dict(),
            "guarded": self.guarded.to_dict(),
            "difference": self.difference.to_dict(),
        }


def estimate_rate(outcomes: Sequence[bool]) -> Estimate:
    """Return the rate with its Wilson interval."""
    rate = fmean(outcomes)
    return Estimate(rate, *compute_wilson_interval(rate, len(outcomes)))


def estimate_mean(values: Sequence[float]) -> Estimate:
    """Return the mean with its Student's t interval."""
    mean = fmean(values)
    if len(values) < 2:
        return Estimate(mean)
    return Estimate(mean, *compute_mean_interval(values))


def compare_rates(baseline: Sequence[bool], guarded: Sequence[bool]) -> Comparison:
    """Compare paired outcomes. The difference has Newcombe's score interval for paired rates (1998, method 10)."""
    baseline_rate = estimate_rate(baseline)
    guarded_rate = estimate_rate(guarded)
    interval = compute_paired_difference_interval(baseline, guarded)
    difference = Estimate(guarded_rate.value - baseline_rate.value, *interval)
    return Comparison(len(baseline), baseline_rate, guarded_rate, difference)


def compare_means(baseline: Sequence[float], guarded: Sequence[float]) -> Comparison:
    """Compare paired values. The difference is the mean of the pairs' differences."""
    differences = [after - before for before, after in zip(baseline, guarded, strict=True)]
    return Comparison(len(baseline), estimate_mean(baseline), estimate_mean(guarded), estimate_mean(differences))
