"""Two-sided 95% confidence intervals, as (lower, upper)."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from scipy.special import ndtri, stdtrit

Interval = tuple[float, float]

_UPPER_QUANTILE = 0.975
Z_95 = float(ndtri(_UPPER_QUANTILE))


def compute_wilson_interval(proportion: float, sample_size: float, z: float = Z_95) -> Interval:
    """Return the Wilson score interval, which has a positive width also at a `proportion` of 0 or 1.

    `sample_size` may be a fractional effective sample size, which `scipy.stats.binomtest` does not accept. `z` is the
    quantile of the standard normal distribution.
    """
    center = proportion + z**2 / (2 * sample_size)
    radius = z * math.sqrt(proportion * (1 - proportion) / sample_size + z**2 / (4 * sample_size**2))
    scale = 1 + z**2 / sample_size
    return max(0.0, (center - radius) / scale), min(1.0, (center + radius) / scale)


def compute_mean_interval(values: Sequence[float]) -> Interval:
    """Return Student's t interval for the mean of at least two `values`."""
    mean = fmean(values)
    margin = float(stdtrit(len(values) - 1, _UPPER_QUANTILE)) * stdev(values) / math.sqrt(len(values))
    return mean - margin, mean + margin


def _compute_phi(first: Sequence[bool], second: Sequence[bool]) -> float:
    """Return the phi coefficient of paired outcomes, with Newcombe's continuity correction."""
    pair_count = len(first)
    first_count = sum(first)
    second_count = sum(second)
    margin_product = first_count * (pair_count - first_count) * second_count * (pair_count - second_count)
    if not margin_product:
        return 0.0
    both_count = sum(all(pair) for pair in zip(first, second, strict=True))
    determinant: float = pair_count * both_count - first_count * second_count
    if determinant > 0:
        determinant = max(determinant - pair_count / 2, 0)
    return determinant / math.sqrt(margin_product)


def compute_paired_difference_interval(first: Sequence[bool], second: Sequence[bool]) -> Interval:
    """Return the score interval for the rate of `second` minus the rate of `first` (Newcombe 1998, method 10)."""
    first_rate = fmean(first)
    second_rate = fmean(second)
    first_lower, first_upper = compute_wilson_interval(first_rate, len(first))
    second_lower, second_upper = compute_wilson_interval(second_rate, len(second))
    phi = _compute_phi(first, second)

    def combine_margins(x: float, y: float) -> float:
        return math.sqrt(max(0.0, x**2 - 2 * phi * x * y + y**2))

    difference = second_rate - first_rate
    lower = difference - combine_margins(second_rate - second_lower, first_upper - first_rate)
    upper = difference + combine_margins(second_upper - second_rate, first_rate - first_lower)
    return lower, upper
