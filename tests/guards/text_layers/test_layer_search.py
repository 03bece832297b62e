"""The layer search algorithm and its scores, without a denoiser."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safeguard.guards.text_layers import search


def search_with_oracle(layer_count, required_layers):
    return search.find_layer_group(layer_count, lambda group: [float(required_layers <= set(group))])


@st.composite
def search_cases(draw):
    layer_count = draw(st.integers(24, 140))
    return layer_count, draw(st.sets(st.integers(0, layer_count - 1), min_size=1))


@given(search_cases())
def test_search_includes_required_layers_within_half_of_linear_scan_cost(case):
    layer_count, required_layers = case
    group, trials = search_with_oracle(layer_count, required_layers)
    assert required_layers <= set(group)
    assert (group[0], group[-1]) == (min(required_layers), max(required_layers))
    assert len(trials) + search.REFERENCE_PASS_COUNT <= layer_count / 2


@pytest.mark.parametrize(
    ("layer_count", "required_layers"), [(24, {10}), (70, {55, 56, 57}), (57, {3, 40}), (4, {0, 3}), (1, {0})]
)
def test_search_returns_exactly_required_layers(layer_count, required_layers):
    group, _ = search_with_oracle(layer_count, required_layers)
    assert set(group) == required_layers


def test_one_unswapped_probe_makes_group_insufficient():
    assert search.Trial((0,), (1.0,) * 19 + (0.7,)).is_sufficient
    assert not search.Trial((0,), (1.0,) * 19 + (0.0,)).is_sufficient


def test_latent_score_is_zero_if_one_tile_is_unswapped():
    original, target = torch.randn(2, 4, 32, 64, generator=torch.Generator().manual_seed(0))
    swapped = target.clone()
    assert search.score_latent_swap(original, target, swapped) == 1
    swapped[:, 8:16, 16:24] = original[:, 8:16, 16:24]
    assert search.score_latent_swap(original, target, swapped) == 0
