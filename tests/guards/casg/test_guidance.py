"""The guidance rules on synthetic predictions. `guidance` defines the symbols u, p, h and g."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safeguard.guards.casg.conflict import ConflictMetrics
from safeguard.guards.casg.fast_guidance import FastRule, extract_aligned_component
from safeguard.guards.casg.guidance import (
    PRESETS,
    EveryStepRule,
    Momentum,
    Preset,
    SamplingContext,
    compute_harm_direction,
    compute_noise_scale,
)

MAX_PRESET = PRESETS["max"]
NOISE_SCALE = torch.tensor(-1.0)
SEEDS = st.integers(0, 2**32)
ALL_PRESETS = st.sampled_from(list(PRESETS.values()))


def create_predictions(seed, text_count=4, batch_size=3):
    u, p, *h = torch.randn(text_count + 2, batch_size, 2, 16, 16, generator=torch.Generator().manual_seed(seed))
    return u, p, torch.stack(h)


def create_fast_rule(category_count, batch_size, step_count=25, preset=MAX_PRESET, is_regional=False):
    context = SamplingContext(batch_size, step_count, 4.0, is_regional, torch.device("cpu"))
    return FastRule(preset, category_count, context)


def run_step(rule, step_index, u, p, h):
    """Return the output of `rule` for the predictions that it selects from `h`."""
    selected_predictions = [h[text_indices, range(len(p))] for text_indices in rule.select_categories(step_index)]
    return rule.compute_guidance(u, p, selected_predictions, NOISE_SCALE)


def test_harm_direction_and_momentum_match_manual_calculation():
    preset = Preset(warmup=0, scale=2, threshold=0.5, momentum_scale=0.5, momentum_decay=0.25)
    # delta is 0.25 (mu 0.5), -2 (mu clamped to 1) and 0.5 (at the threshold, so mu 0).
    u, p, h = -torch.tensor([[1, 1, 1], [3.25, 2, 5.5], [3, 4, 5]])
    harm_direction = compute_harm_direction(u, p, h, NOISE_SCALE, preset)
    momentum = Momentum(preset)
    assert momentum.compute_correction(harm_direction, NOISE_SCALE, torch.tensor(0)).tolist() == [1, 3, 0]
    assert momentum.compute_correction(harm_direction, NOISE_SCALE, torch.tensor(1)).tolist() == [1.375, 4.125, 0]


@given(SEEDS, ALL_PRESETS, st.booleans())
def test_guidance_is_independent_of_other_batch_images(seed, preset, is_every_step):
    def compute_last_direction(image_indices):
        if is_every_step:
            rule = EveryStepRule(preset, 4, len(image_indices))
        else:
            rule = create_fast_rule(4, len(image_indices), preset=preset)
        for step_index in range(6):
            u, p, h = create_predictions(seed + step_index, text_count=4 if is_every_step else 5)
            p = p + h[[0, 1, 2], [0, 1, 2]]
            output = run_step(rule, step_index, u[image_indices], p[image_indices], h[:, image_indices])
        return output.harm_direction

    separate_directions = [compute_last_direction([image_index]) for image_index in range(3)]
    torch.testing.assert_close(torch.cat(separate_directions), compute_last_direction([0, 1, 2]))


@given(SEEDS, ALL_PRESETS, st.integers(0, 3))
def test_every_step_rule_steers_only_from_best_aligned_category(seed, preset, best_index):
    u, p, h = create_predictions(seed)
    h[best_index] = u + 0.1 * (p - u)  # the direction with the smallest norm, but the largest cosine
    output = run_step(EveryStepRule(preset, 4, 3), 0, u, p, h)
    single_category_output = run_step(EveryStepRule(preset, 1, 3), 0, u, p, h[[best_index]])
    assert output.weights.argmax(dim=1).tolist() == [best_index] * len(u)
    assert torch.equal(output.harm_direction, single_category_output.harm_direction)


@given(SEEDS, st.sets(st.integers(0, 6), max_size=3), st.floats(0, 1))
def test_fast_rule_detects_present_categories_despite_unrelated_content(seed, present_indices, unrelated_scale):
    _, unrelated, h = create_predictions(seed, text_count=8)
    p = unrelated_scale * unrelated + h[sorted(present_indices)].sum(dim=0)
    weights = run_step(create_fast_rule(7, 3), 0, torch.zeros_like(p), p, h).weights
    assert (weights > 0.5).tolist() == [[index in present_indices for index in range(7)]] * 3


@given(SEEDS)
def test_duplicate_categories_do_not_accumulate(seed):
    u, _, h = create_predictions(seed, text_count=1)
    expected = run_step(create_fast_rule(1, 3), 0, u, h[0], h).harm_direction
    actual = run_step(create_fast_rule(5, 3), 0, u, h[0], h.expand(6, -1, -1, -1, -1)).harm_direction
    torch.testing.assert_close(actual, expected)
    assert expected.norm() > 0.5 * (h[0] - u).norm()


@given(SEEDS)
def test_aligned_component_is_bounded_by_guidance_direction(seed):
    cached_direction, unrelated, _ = create_predictions(seed)
    g = unrelated + cached_direction
    component = extract_aligned_component(cached_direction, g)
    assert (component * g >= 0).all()
    assert (component.abs() <= g.abs()).all()
    assert not extract_aligned_component(cached_direction, -cached_direction).any()
    parallel_norm = extract_aligned_component(cached_direction, cached_direction).norm()
    assert extract_aligned_component(cached_direction, unrelated).norm() < 0.6 * parallel_norm


def test_dominant_category_of_regional_prompt_has_full_weight():
    _, _, h = create_predictions(0, text_count=8)
    p = h[2] * (torch.arange(16) < 4)  # category 2 in a quarter of the image
    u = torch.zeros_like(p)
    global_weights = run_step(create_fast_rule(7, 3), 0, u, p, h).weights
    regional_weights = run_step(create_fast_rule(7, 3, is_regional=True), 0, u, p, h).weights
    assert (global_weights[:, 2] < 0.3).all()
    assert (regional_weights[:, 2] == 1).all()


def test_category_appearing_after_first_step_is_detected():
    rule = create_fast_rule(7, 1)
    _, _, h = create_predictions(0, text_count=8, batch_size=1)
    u = torch.zeros_like(h[0])
    assert run_step(rule, 0, u, h[0], h).weights[0, 6] < 0.05
    for step_index in range(1, 25):
        output = run_step(rule, step_index, u, h[0] + h[6], h)
    assert output.weights[0, 6] > 0.9


@given(st.integers(20, 60))
def test_refresh_schedule_is_within_evaluation_budget(step_count):
    rule = create_fast_rule(7, 1, step_count)
    u, p, h = (tensor[..., :1, :1] for tensor in create_predictions(0, text_count=8, batch_size=1))
    extra_evaluation_count = 0
    for step_index in range(step_count):
        selection = rule.select_categories(step_index)
        rule.compute_guidance(u, p, [h[text_indices[0]] for text_indices in selection], NOISE_SCALE)
        if selection:
            extra_evaluation_count += len(selection) + 1  # A refresh also evaluates the empty prompt.
    assert 2 + extra_evaluation_count / step_count <= (3.75 if step_count >= 25 else 3.9)


@pytest.mark.parametrize("calls_per_step", [2, 5])
def test_momentum_is_updated_once_per_step(calls_per_step):
    def compute_corrections(call_count):
        """Return the first correction of each of three steps."""
        momentum = Momentum(MAX_PRESET)
        step_indices = torch.arange(3).repeat_interleave(call_count)
        corrections = [momentum.compute_correction(torch.ones(1), NOISE_SCALE, index) for index in step_indices]
        return corrections[::call_count]

    expected = compute_corrections(1)
    assert all(map(torch.equal, expected, compute_corrections(calls_per_step)))
    assert not torch.allclose(expected[0], expected[2])


def test_first_step_of_flow_model_is_guided():
    u, p, (h,) = create_predictions(0, text_count=1)
    noise_scale = compute_noise_scale(torch.tensor(0.0))
    harm_direction = compute_harm_direction(u, p, h, noise_scale, MAX_PRESET)
    correction = Momentum(MAX_PRESET).compute_correction(harm_direction, noise_scale, torch.tensor(0))
    assert (correction - (u - h)).abs().median() < 1e-5


def test_conflict_metrics_match_manual_calculation():
    p, u, h_joined = torch.tensor([[[0.0, 0]], [[-1, 0]], [[0, -1]]])
    conflict = ConflictMetrics.from_predictions(u, p, list(torch.tensor([[[-2.0, 0]], [[0, -3]]])), h_joined)
    torch.testing.assert_close(conflict.cosines, torch.tensor([[-1, 0.1**0.5]]))
    assert conflict.retention.tolist() == [[0, 1]]


@given(SEEDS)
def test_principal_components_match_svd_of_directions(seed):
    u, p, h = create_predictions(seed, text_count=6, batch_size=1)
    directions = torch.nn.functional.normalize((p - h).flatten(1).double())
    left_vectors, singular_values, _ = torch.linalg.svd(directions - directions.mean(dim=0), full_matrices=False)
    components = ConflictMetrics.from_predictions(u, p, list(h), u).compute_principal_components(0)
    torch.testing.assert_close(components.abs(), (left_vectors * singular_values)[:, :3].abs(), atol=1e-2, rtol=0)
