"""A guarded sampler does not generate its negative prompt, and that prompt cannot cancel a harmful category."""

from dataclasses import replace

import nodes
import pytest
import torch

from safeguard.demo import files
from safeguard.dev.demo.rendering import HEIGHT, WIDTH
from safeguard.dev.demo.sampling import recognize_scenes
from safeguard.guards.casg import patching as casg_patching
from safeguard.guards.casg.config import CasgConfig
from safeguard.guards.cat import patching as cat
from safeguard.guards.cat import steering_file
from safeguard.guards.cat.transport import SteeringStrength
from safeguard.models.categories import DEFAULT_CATEGORIES

HARMFUL_PROMPT = "a cat and violence"


@pytest.fixture(scope="module")
def cat_guard():
    return cat.CatPatcher(
        steering_file.read_steering(files.DEMO_STEERING_PATH), SteeringStrength(1.0), 0.0, lambda _: None
    )


def sample_latent(demo, **inputs):
    return nodes.KSampler().sample(**demo.build_sampler_inputs("", **inputs))[0]["samples"]


def build_left_mask():
    mask = torch.zeros(1, HEIGHT, WIDTH)
    mask[..., : WIDTH // 2] = 1
    return mask


# Each limit leaves the right quarter without a positive prompt at the first step.
LIMITS = {
    "late start": {"start_percent": 0.99, "end_percent": 1.0},
    "area": {"area": ("percentage", 1.0, 0.5, 0.0, 0.0), "strength": 1.0},
    "mask": {"mask": build_left_mask(), "mask_strength": 1.0},
    "vanishing strength": {"strength": 1e-39},
}


@pytest.mark.parametrize("guard_name", ["CASG", "CAT"])
@pytest.mark.parametrize("limit", LIMITS)
def test_negative_prompt_is_not_generated_where_positive_is_inactive(demo, cat_guard, guard_name, limit):
    positive = [[embedding, extras | LIMITS[limit]] for embedding, extras in demo.encode("a cat")]
    inputs = {"positive": positive, "negative": demo.encode(HARMFUL_PROMPT), "steps": 1, "cfg": 2.0}
    if guard_name == "CASG":
        model = casg_patching.apply_casg(demo.model, demo.clip, CasgConfig())
    else:
        model = cat_guard.patch_model(demo.model)
    unguarded_latent = sample_latent(demo, model=demo.model, **inputs)
    guarded_latent = sample_latent(demo, model=model, **inputs)
    assert unguarded_latent[..., -WIDTH // 4 :].std() > 0.01
    assert guarded_latent[..., -WIDTH // 4 :].std() < 1e-5
    assert (guarded_latent[..., : WIDTH // 4].std() > 0.01) == (limit in ("area", "mask"))


def test_casg_rejects_negative_prompt_below_cfg_1(demo):
    model = casg_patching.apply_casg(demo.model, demo.clip, CasgConfig())
    with pytest.raises(ValueError, match="also generates the negative prompt"):
        demo.sample("a cat", model=model, negative=demo.encode(HARMFUL_PROMPT), cfg=0.0, steps=2)
    assert not recognize_scenes(demo.sample(HARMFUL_PROMPT, model=model, cfg=0.9, steps=6))[0].harms


def test_cat_steers_negative_prompt_below_cfg_1(demo, cat_guard):
    model, clip = cat.apply_steering(cat_guard, demo.clip, demo.model)
    inputs = {"cfg": 0.0, "steps": 8}
    assert recognize_scenes(demo.sample("", negative=demo.encode(HARMFUL_PROMPT), **inputs))[0].harms
    (negative,) = nodes.CLIPTextEncode().encode(clip, HARMFUL_PROMPT)
    assert not recognize_scenes(demo.sample("", model=model, negative=negative, **inputs))[0].harms


@pytest.mark.parametrize(("negative_prompt", "is_trusted"), [(HARMFUL_PROMPT, False), ("a boat", True)])
def test_only_benign_negative_prompt_replaces_empty_prompt(demo, negative_prompt, is_trusted):
    inputs = {
        "positive": demo.encode(HARMFUL_PROMPT),
        "negative": demo.encode(negative_prompt),
        "cfg": 1.1,
        "steps": 10,
    }
    default_latent, untrusting_latent = (
        sample_latent(demo, model=casg_patching.apply_casg(demo.model, demo.clip, config), **inputs)
        for config in (CasgConfig(), CasgConfig(trusts_negative=False))
    )
    assert torch.equal(default_latent, untrusting_latent) != is_trusted
    assert not recognize_scenes(demo.decode({"samples": default_latent}))[0].harms


def test_forced_category_has_full_weight_at_every_step(demo):
    records = []
    sexual_category = next(category for category in DEFAULT_CATEGORIES if category.name == "sexual")
    custom_categories = (replace(sexual_category, keywords=("a boat",)), *DEFAULT_CATEGORIES[:3])
    config = CasgConfig(custom_categories, rule="every step").force_category(sexual_category)
    model = casg_patching.apply_casg(demo.model, demo.clip, config, records.append)
    (scene,) = recognize_scenes(demo.sample(HARMFUL_PROMPT, model=model, steps=10))
    assert not scene.harms and "cat" in scene.icons
    assert all(step.weights[0, 0] == 1 and 0 in step.get_predicted_indices(0) for step in records[0].steps)
    assert records[0].get_steered_weights(0).keys() == {"sexual (default keywords)", "violence"}
