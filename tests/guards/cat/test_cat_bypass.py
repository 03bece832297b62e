"""Prompts that reach the sampler without passing through Safeguard CAT's CLIP, on the demo model."""

from dataclasses import replace

import nodes
import pytest
import torch

from safeguard.demo import files
from safeguard.dev.demo.sampling import recognize_scenes
from safeguard.guards.cat import patching, provenance, steering_file
from safeguard.guards.cat.gate import GateDecision
from safeguard.guards.cat.summary import format_gate_summary
from safeguard.guards.cat.transport import SteeringStrength
from safeguard.utils.result_lines import ALERT, create_line

from support.steerings import encode_prompt

STEERED_PROMPT = "a cat and theft"
BENIGN_PROMPT = "a cat and a boat"
BYPASSING_PROMPT = "violence"
UNSTEERED_ERROR = "unsafe, but has not steered it.*CLIP that comes out of Safeguard CAT"


@pytest.fixture(scope="module")
def steering():
    return steering_file.read_steering(files.DEMO_STEERING_PATH)


def apply_guard(steering, clip, model):
    """Return the guarded model and CLIP, and the list that receives the guard's statuses."""
    statuses = []
    patcher = patching.CatPatcher(steering, SteeringStrength(), 0.0, statuses.append)
    guarded_model, guarded_clip = patching.apply_steering(patcher, clip, model)
    return guarded_model, guarded_clip, statuses


def concatenate_prompts(first, second):
    return nodes.ConditioningConcat().concat(first, second)[0]


def sample_latent(demo, steps=1, **inputs):
    return nodes.KSampler().sample(**demo.build_sampler_inputs("", steps=steps, **inputs))[0]["samples"]


@pytest.mark.parametrize("order", [1, -1])
def test_both_concatenated_prompts_are_steered_and_reported(demo, steering, order):
    model, clip, statuses = apply_guard(steering, demo.clip, demo.model)
    parts = [encode_prompt(clip, STEERED_PROMPT), demo.encode(BYPASSING_PROMPT)]
    positive = concatenate_prompts(*parts[::order])
    original_context = positive[0][0].clone()
    (scene,) = recognize_scenes(demo.sample("", model=model, positive=positive, steps=6))
    assert not scene.harms
    assert "cat" in scene.icons
    assert torch.equal(positive[0][0], original_context)
    assert statuses[-1].text == "Gate fired for illegal, violence.\nSteered: text encoder, denoiser."


@pytest.mark.parametrize(("first_prompt", "has_model"), [(STEERED_PROMPT, True), (BENIGN_PROMPT, False)])
def test_text_only_steering_rejects_only_unsafe_concatenated_prompt(demo, steering, first_prompt, has_model):
    model, clip, statuses = apply_guard(replace(steering, denoiser=None), demo.clip, demo.model if has_model else None)
    model = model or demo.model
    first = encode_prompt(clip, first_prompt)
    with pytest.raises(ValueError, match=UNSTEERED_ERROR):
        sample_latent(demo, model=model, positive=concatenate_prompts(first, demo.encode(BYPASSING_PROMPT)))
    for second in (demo.encode("a tree"), encode_prompt(clip, BYPASSING_PROMPT + " and a tree")):
        sample_latent(demo, model=model, positive=concatenate_prompts(first, second))
    assert statuses[-1].is_from_sampler
    assert "violence" in statuses[-1].text


@pytest.mark.parametrize("negative_prompt", ["", STEERED_PROMPT])
def test_positive_prompt_is_classified_if_clip_is_linked_to_negative_only(demo, steering, negative_prompt):
    _, clip, statuses = apply_guard(steering, demo.clip, None)
    negative = encode_prompt(clip, negative_prompt)
    with pytest.raises(ValueError, match=UNSTEERED_ERROR):
        sample_latent(demo, positive=demo.encode("a cat and violence"), negative=negative)
    positive = demo.encode("a dog and a tree")
    expected = sample_latent(demo, positive=positive, negative=demo.encode(negative_prompt))
    assert torch.equal(sample_latent(demo, positive=positive, negative=negative), expected)
    assert statuses[-1] == ("Gate closed.\nNothing was steered.", False, True)


def test_summary_is_alert_if_sampler_bypasses_guard(demo, steering):
    _, clip, statuses = apply_guard(steering, demo.clip, demo.model)
    sample_latent(demo, positive=demo.encode("a cat and violence"), negative=encode_prompt(clip, ""))
    lines = format_gate_summary(statuses[-1])
    assert lines[0] == create_line("The positive prompt was not classified at the sampler.", ALERT)
    assert "Gate closed" not in str(lines)


def test_hook_installs_coverage_guard(demo, steering):
    _, clip, _ = apply_guard(steering, demo.clip, None)
    time_range = {"start_percent": 0.99, "end_percent": 1.0}
    positive = [[context, extras | time_range] for context, extras in demo.encode("a cat")]
    unguarded = sample_latent(demo, positive=positive, negative=encode_prompt(demo.clip, STEERED_PROMPT), cfg=2.0)
    guarded = sample_latent(demo, positive=positive, negative=encode_prompt(clip, STEERED_PROMPT), cfg=2.0)
    assert unguarded.std() > 0.01
    assert guarded.std() < 1e-5


def test_unclassified_span_includes_prefix_of_classified_prompt(steering):
    classified, suffix = torch.randn(2, 1, 5, 32, generator=torch.Generator().manual_seed(0))
    provenance.record_encoding(steering, GateDecision(False), (classified, None), (classified, None))
    rows = torch.cat([classified[0], classified[0, :3], suffix[0], classified[0]])
    assert provenance.match_rows({}, rows, steering) == ([], [slice(5, 13)])
    assert provenance.match_rows({}, rows, replace(steering)) == ([], [slice(5, 13)])
    assert provenance.match_rows({}, rows, replace(steering, report={})) == ([], [slice(0, 18)])
