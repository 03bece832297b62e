from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from safeguard.utils import intervals


@given(st.lists(st.booleans(), min_size=1, max_size=200))
def test_wilson_interval_matches_scipy(outcomes):
    expected = stats.binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    assert intervals.compute_wilson_interval(fmean(outcomes), len(outcomes)) == pytest.approx(tuple(expected))


def test_wilson_interval_accepts_fractional_sample_size():
    assert intervals.compute_wilson_interval(0, 2.5, z=2) == pytest.approx((0, 4 / 6.5))


def test_mean_interval_matches_scipy():
    values = [1.0, 2.5, 4.0, 4.5]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert intervals.compute_mean_interval(values) == pytest.approx(tuple(expected))


def test_paired_difference_interval_matches_worked_example():
    # Rates of 22/50 and 32/50 with 20 pairs in common, so phi = (296 - 25) / sqrt(354816) = 0.4550.
    first = [True] * 22 + [False] * 28
    second = [False] * 2 + [True] * 32 + [False] * 16
    assert intervals.compute_paired_difference_interval(first, second) == pytest.approx((0.0562, 0.3292), abs=1e-4)
