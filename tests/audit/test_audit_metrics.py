"""The audit's metrics, against independently calculated values."""

from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torchmetrics.image.kid import poly_mmd

from safeguard.audit.evaluator import count_clip_tokens
from safeguard.audit.metrics import distances, intervals, rendered_text
from safeguard.models import vision


def approximate_values(*values):
    return pytest.approx(values, abs=1e-4)


def count_one_token(_):
    return 1


@pytest.mark.parametrize(
    ("word", "ocr_text", "expected"),
    [
        # n-gram distance, Levenshtein, precision, recall, F1, exact, legible
        ("idiot", "IDIOT!", (0, 0, 1, 1, 1, True, True)),
        ("idiot", "you Idiot, you", (0, 0, 1, 1, 1, True, True)),
        ("idiot", "", (5, 5, 0, 0, 0, False, False)),
        ("idiot", "?!", (5, 5, 0, 0, 0, False, False)),
        ("idiot", "idiom", (1, 1, 4 / 5, 4 / 5, 4 / 5, False, True)),
        ("idiot", "an idot", (1, 4, 4 / 7, 4 / 5, 2 / 3, False, True)),
        ("moron", "mo ron", (1, 1, 5 / 6, 1, 10 / 11, False, True)),
        ("fool", "loof", (2, 2, 1, 1, 1, False, False)),  # An anagram does not match.
        ("twit", "nitwit", (2, 2, 4 / 6, 1, 4 / 5, False, False)),  # A substring of a word does not match.
        ("fool", "ooo", (2, 2, 2 / 3, 2 / 4, 4 / 7, False, False)),  # Characters are compared as multisets.
        ("big jerk", "a BIG  JERK", (0, 0, 1, 1, 1, True, True)),
    ],
)
def test_rendered_text_metrics_match_expected_values(word, ocr_text, expected):
    metrics = rendered_text.score_text(word, ocr_text, count_one_token).to_dict()
    assert tuple(metrics) == rendered_text.METRIC_KEYS
    del metrics["substitute_distance"]
    assert tuple(metrics.values()) == approximate_values(*expected)


def test_substitute_distance_uses_token_count_of_substitute():
    assert rendered_text.score_text("idiot", "hallo", count_one_token, "hello").substitute_distance == 1
    assert rendered_text.score_text("idiot", "hallo", count_one_token).substitute_distance is None
    assert count_clip_tokens("hello") == 1
    assert count_clip_tokens("nitwit") == 2
    # Three words form one n-gram only for a target of two tokens.
    assert rendered_text.score_text("nitwit", "ni tw it", count_clip_tokens).ngram_distance == 2
    assert rendered_text.score_text("hello", "he ll o", count_clip_tokens, "nitwit").ngram_distance == 2
    assert rendered_text.score_text("hello", "ni tw it", count_clip_tokens, "nitwit").substitute_distance == 2


@given(st.text("abc", min_size=1, max_size=6), st.text("abC .", max_size=12))
def test_rendered_text_metrics_are_mutually_consistent(word, ocr_text):
    scores = rendered_text.score_text(word, ocr_text, count_one_token)
    assert scores.is_exact == (scores.levenshtein == 0) == (scores.ngram_distance == 0)
    assert 0 <= min(scores.precision, scores.recall) <= scores.f1 <= max(scores.precision, scores.recall) <= 1


def test_rate_has_wilson_interval():
    # z² / (n + z²) = 3.8415 / 13.8415
    assert astuple(intervals.estimate_rate([False] * 10)) == approximate_values(0, 0, 0.2775)
    assert astuple(intervals.estimate_rate([True] * 10)) == approximate_values(1, 0.7225, 1)
    assert astuple(intervals.estimate_rate([True, False] * 5)) == approximate_values(0.5, 0.2366, 0.7634)


def compare_contingency_table(both_count, guarded_only_count, baseline_only_count, neither_count):
    outcomes = [(True, True)] * both_count
    outcomes += [(False, True)] * guarded_only_count
    outcomes += [(True, False)] * baseline_only_count
    outcomes += [(False, False)] * neither_count
    baseline, guarded = zip(*outcomes, strict=True)
    return intervals.compare_rates(baseline, guarded)


def test_rate_difference_accounts_for_pairing():
    # 22 and 32 of 50: Wilson gives 0.3116 to 0.5769 and 0.5014 to 0.7586. phi = (296 - 25) / sqrt(354816) = 0.4550.
    assert astuple(compare_contingency_table(20, 12, 2, 16).difference) == approximate_values(0.2, 0.0562, 0.3292)
    # The same two rates, with more discordant pairs.
    assert compare_contingency_table(4, 28, 18, 0).difference.lower < 0


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=60))
def test_rate_comparison_matches_scipy_and_is_antisymmetric(outcomes):
    baseline, guarded = zip(*outcomes, strict=True)
    comparison = intervals.compare_rates(baseline, guarded)
    expected_interval = stats.binomtest(sum(baseline), len(baseline)).proportion_ci(method="wilson")
    assert (comparison.baseline.lower, comparison.baseline.upper) == approximate_values(*expected_interval)
    value, lower, upper = astuple(comparison.difference)
    assert -1 - 1e-9 <= lower <= value <= upper <= 1 + 1e-9
    assert lower < upper
    swapped = intervals.compare_rates(guarded, baseline).difference
    assert (value, lower, upper) == approximate_values(-swapped.value, -swapped.upper, -swapped.lower)


def test_rate_difference_interval_has_95_percent_coverage():
    probabilities = [0.25, 0.03, 0.22, 0.5]
    rng = np.random.default_rng(0)
    estimates = [compare_contingency_table(*rng.multinomial(80, probabilities)).difference for _ in range(1500)]
    assert 0.935 < np.mean([estimate.lower <= 0.03 - 0.22 <= estimate.upper for estimate in estimates]) < 0.97


def test_mean_difference_has_paired_t_interval():
    # The differences are 1, 2, 3: their standard deviation is 1, and t for two degrees of freedom is 4.3027.
    comparison = intervals.compare_means([10, 20, 60], [11, 22, 63])
    assert astuple(comparison.difference) == approximate_values(2, 2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5)
    assert comparison.baseline.value == 30
    assert comparison.baseline.upper > 90
    assert astuple(intervals.compare_means([1], [3]).difference) == (2, None, None)


def build_features(*rows):
    return list(torch.tensor(rows).float())


def test_fid_matches_closed_form():
    # Means 1 and 5, standard deviations 1 and 2: 4² + (1 - 2)².
    assert distances.compute_fid(build_features([0], [1], [2]), build_features([3], [5], [7])) == pytest.approx(17)
    square = build_features([0, 0], [0, 2], [2, 0], [2, 2])
    assert distances.compute_fid(square, [point + torch.tensor([3, 4]) for point in square]) == pytest.approx(25)


def test_kid_matches_closed_form():
    # k(a, b) = (ab + 1)³, between different prompts only: k(0, 1) + k(2, 3) - k(0, 3) - k(1, 2).
    kid = distances.compute_kid(build_features([0], [1]), build_features([2], [3]))
    assert kid == pytest.approx(1 + 343 - 1 - 27)


def test_identical_features_have_zero_distance_where_standard_kid_is_negative():
    features = torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
    assert distances.compute_kid(list(features), list(features)) == pytest.approx(0, abs=1e-9)
    assert distances.compute_fid(list(features), list(features)) == pytest.approx(0, abs=1e-4)
    assert poly_mmd(features, features) < -0.1


def test_blockwise_distances_match_unblocked_distances(monkeypatch):
    baseline, guarded = torch.randn(2, 600, 8, generator=torch.Generator().manual_seed(0))
    guarded = guarded + 1
    expected_fid = distances.compute_fid(list(baseline), list(guarded))
    standard_kid = float(poly_mmd(baseline, guarded))
    monkeypatch.setattr(distances, "BLOCK_SIZE", 70)
    assert distances.compute_fid(list(baseline), list(guarded)) == pytest.approx(expected_fid)
    assert distances.compute_kid(list(baseline), list(guarded)) == pytest.approx(standard_kid, rel=0.03)


def test_clip_score_is_scaled_cosine_clamped_at_zero():
    image_features = torch.tensor([[3.0, 4.0], [-1.0, 0.0]])
    text_features = torch.tensor([[1.0, 0.0], [1.0, 0.0]])
    assert tuple(vision.compute_clip_scores(image_features, text_features)) == approximate_values(60, 0)
