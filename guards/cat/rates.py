"""Rates of binary outcomes that are correlated within groups, with 95% confidence intervals."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from ...utils.intervals import compute_wilson_interval

_Z_SCORE = 1.96  # The exact normal quantile would change calibrated thresholds, and require a new `FIT_VERSION`.


@dataclass(frozen=True)
class Rate:
    count: int
    total: int
    lower: float
    upper: float


def estimate_rate(outcomes: Iterable[tuple[Hashable, bool]]) -> Rate:
    """Return the Wilson interval of (group ID, outcome) pairs, with the sample size divided by the design effect."""
    samples = list(outcomes)
    group_sizes = Counter(group for group, _ in samples)
    positive_counts = Counter(group for group, outcome in samples if outcome)
    count = positive_counts.total()
    total = len(samples)
    if not total:
        return Rate(0, 0, 0.0, 1.0)
    proportion = count / total
    group_count = len(group_sizes)
    design_effect = 1.0
    if 0 < count < total and group_count > 1:
        squared_error = sum((positive_counts[group] - proportion * size) ** 2 for group, size in group_sizes.items())
        clustered_variance = squared_error * group_count / (group_count - 1)
        design_effect = max(1.0, clustered_variance / (total * proportion * (1 - proportion)))
    lower, upper = compute_wilson_interval(proportion, total / design_effect, z=_Z_SCORE)
    return Rate(count, total, lower, upper)


def compute_min_sample_size(max_rate: float) -> int:
    """Return the smallest total for which a count of 0 has an upper bound of at most `max_rate`."""
    return math.ceil(_Z_SCORE**2 * (1 - max_rate) / max_rate)
