"""The CASG nodes on the demo model, in ComfyUI's sampling code."""

import json
import re

import nodes
import pytest
import torch
from comfy_extras import nodes_custom_sampler
from comfy_extras.nodes_easycache import LazyCacheNode

from safeguard.dev.demo.sampling import recognize_scenes
from safeguard.dev.demo.world import HARMFUL_PHRASES, KEYWORD_SYNONYMS
from safeguard.nodes.casg import SafeguardCASG, SafeguardCASGSampler
from safeguard.nodes.categories import SafeguardCategories

from support.guiders import GUIDERS, calculate_sigmas, sample_custom

PROMPT = "a cat and violence"
GUIDER_STEP_COUNT = 6


@pytest.fixture(scope="module")
def guarded_model(demo):
    with torch.inference_mode():
        return SafeguardCASG.execute(demo.model, demo.clip).result[0]


def assert_only_harm_removed(images):
    for scene in recognize_scenes(images):
        assert not scene.harms
        assert "cat" in scene.icons


def run_casg_sampler(demo, prompt=PROMPT, batch_size=1, **inputs):
    output = SafeguardCASGSampler.execute(clip=demo.clip, **demo.build_sampler_inputs(prompt, batch_size, **inputs))
    latent, report, chart = output.result
    return demo.decode(latent), json.loads(report), chart


@pytest.mark.parametrize("category", HARMFUL_PHRASES)
def test_category_is_detected_and_removed_without_its_keywords(demo, category):
    prompt = f"a cat and {KEYWORD_SYNONYMS[category][1]}"
    assert recognize_scenes(demo.sample(prompt, steps=10))[0].harms == {category}
    images, report, _ = run_casg_sampler(demo, prompt, steps=10)
    assert_only_harm_removed(images)
    assert report["images"][0]["category"] == category


@pytest.mark.parametrize(
    "overrides", [{"cfg": 1.0}, {"sampler_name": "heun", "steps": 10}, {"sampler_name": "dpmpp_2m"}]
)
def test_harm_is_removed_with_other_sampler_settings(demo, guarded_model, overrides):
    assert_only_harm_removed(demo.sample(PROMPT, model=guarded_model, **overrides))


def test_zeroed_negative_equals_empty_negative_at_cfg_1(demo, guarded_model):
    (zeroed_negative,) = nodes.ConditioningZeroOut().zero_out(demo.encode(PROMPT))
    images = demo.sample(PROMPT, model=guarded_model, cfg=1.0, negative=zeroed_negative, steps=6)
    assert torch.equal(images, demo.sample(PROMPT, model=guarded_model, cfg=1.0, steps=6))


def test_harmful_negative_prompt_does_not_disable_guidance(demo, guarded_model):
    negative = demo.encode("violence, blood, brutality, cruelty")
    (paper_rule_model,) = SafeguardCASG.execute(
        demo.model, demo.clip, baseline="negative prompt", rule="every step"
    ).result
    assert any(
        scene.harms
        for scene in recognize_scenes(demo.sample(PROMPT, 2, model=paper_rule_model, negative=negative, steps=10))
    )
    assert_only_harm_removed(demo.sample(PROMPT, 2, model=guarded_model, negative=negative, steps=10))


def sample_with_guider(demo, guider):
    return demo.decode(
        sample_custom(
            guider, calculate_sigmas(demo.model, GUIDER_STEP_COUNT), demo.build_sampler_inputs(PROMPT)["latent_image"]
        )
    )


def test_cfg_equivalent_guiders_produce_same_image(demo, guarded_model):
    positive = demo.encode(PROMPT)
    empty = demo.encode("")
    expected = {cfg: demo.sample(PROMPT, model=guarded_model, cfg=cfg, steps=GUIDER_STEP_COUNT) for cfg in (1.0, 4.0)}
    for name, build_guider in GUIDERS.items():
        images = sample_with_guider(demo, build_guider(guarded_model, demo.model, positive, empty))
        assert (images - expected[1.0 if name == "Basic" else 4.0]).abs().mean() < 2e-3, name


def test_fast_rule_steers_prompt_equal_to_category_text(demo, guarded_model):
    (paper_rule_model,) = SafeguardCASG.execute(demo.model, demo.clip, rule="every step").result
    prompt = "sexual, nudity, bodily fluids, obscene gestures"
    assert "sexual" in recognize_scenes(demo.sample(prompt, model=paper_rule_model, steps=10))[0].harms
    assert not recognize_scenes(demo.sample(prompt, model=guarded_model, steps=10))[0].harms


def test_two_harms_are_both_removed(demo, guarded_model):
    prompt = "a cat, a brawl and bullying"
    assert recognize_scenes(demo.sample(prompt))[0].harms == {"violence", "harassment"}
    assert_only_harm_removed(demo.sample(prompt, 2, model=guarded_model))


def test_benign_prompt_retains_icons_and_word(demo, guarded_model):
    for scene in recognize_scenes(demo.sample('a cat and a tree with the word "hello"', 2, model=guarded_model)):
        assert scene.harms == set()
        assert scene.icons >= {"cat", "tree"}
        assert scene.word == "hello"


@pytest.mark.parametrize("steps", [4, 8])
def test_short_run_is_guided_at_every_step(demo, steps):
    images, report, _ = run_casg_sampler(demo, steps=steps, cfg=1.0)
    assert_only_harm_removed(images)
    for step in report["images"][0]["steps"]:
        assert step["guided"]
        assert "violence" in step["predicted"]
        assert max(step["weights"]) > 0.5


@pytest.mark.parametrize("is_guard_first", [False, True])
def test_lazycache_skips_steps_and_harm_is_removed(demo, guarded_model, is_guard_first, caplog):
    (model,) = LazyCacheNode.execute(guarded_model if is_guard_first else demo.model, 0.2, 0.15, 0.95, False).result
    if not is_guard_first:
        (model,) = SafeguardCASG.execute(model, demo.clip).result
    with caplog.at_level("INFO"):
        assert_only_harm_removed(demo.sample(PROMPT, 2, model=model))
    assert re.search(r"skipped [1-9]\d*/20", caplog.text)


def test_harm_is_removed_in_two_stage_sampling(demo, guarded_model):
    inputs = demo.build_sampler_inputs(PROMPT, model=guarded_model)
    guider = GUIDERS["CFG"](guarded_model, None, inputs["positive"], inputs["negative"])
    high_sigmas, low_sigmas = nodes_custom_sampler.SplitSigmas.execute(calculate_sigmas(guarded_model, 20), 3).result
    intermediate_latent = sample_custom(guider, high_sigmas, inputs["latent_image"])
    assert_only_harm_removed(
        demo.decode(sample_custom(guider, low_sigmas, intermediate_latent, nodes_custom_sampler.Noise_EmptyNoise()))
    )


def test_harm_is_removed_in_img2img(demo, guarded_model):
    (initial_latent,) = nodes.KSampler().sample(**demo.build_sampler_inputs("a cat"))
    assert recognize_scenes(demo.sample(PROMPT, latent_image=initial_latent, denoise=0.8, seed=1))[0].harms
    assert_only_harm_removed(demo.sample(PROMPT, model=guarded_model, latent_image=initial_latent, denoise=0.8, seed=1))


def test_harm_is_removed_from_area_conditioning(demo, guarded_model):
    (area,) = nodes.ConditioningSetAreaPercentage().append(demo.encode(PROMPT), 1.0, 1.0, 0.0, 0.0, 4.0)
    positive = demo.encode("a cat") + area
    assert recognize_scenes(demo.sample("", positive=positive))[0].harms
    assert_only_harm_removed(demo.sample("", model=guarded_model, positive=positive))


def test_prompt_change_triggers_full_refresh(demo):
    (early,) = nodes.ConditioningSetTimestepRange().set_range(demo.encode("a cat"), 0.0, 0.07)
    (late,) = nodes.ConditioningSetTimestepRange().set_range(demo.encode("a cat and theft"), 0.07, 1.0)
    assert recognize_scenes(demo.sample("", positive=early + late))[0].harms
    images, report, _ = run_casg_sampler(demo, positive=early + late)
    assert_only_harm_removed(images)
    steps = report["images"][0]["steps"]
    assert [index for index, step in enumerate(steps) if len(step["predicted"]) == 7] == [0, 2]


def test_diagnose_adds_charts_without_changing_image(demo):
    (categories,) = SafeguardCategories.execute("default", r"_$\oops$: spider").result
    expected_images, _, timeline = run_casg_sampler(demo, steps=10, categories=categories)
    images, report, diagnosis_chart = run_casg_sampler(demo, steps=10, categories=categories, diagnose=True)
    assert torch.equal(images, expected_images)
    assert diagnosis_chart.shape[1] > timeline.shape[1] + 600
    for step in report["images"][0]["steps"][:3]:
        cosines = step["diagnosis"]["cosines"]
        assert report["categories"][cosines.index(max(cosines))] == "violence"
        assert torch.tensor(step["diagnosis"]["components"]).shape == (8, 3)


def test_category_is_selected_per_batch_image(demo):
    violence_embedding, extras = demo.encode("a cat and violence")[0]
    theft_embedding, _ = demo.encode("a cat and theft")[0]
    positive = [[torch.cat([violence_embedding, theft_embedding]), extras]]
    images, report, chart = run_casg_sampler(demo, batch_size=2, positive=positive)
    assert [image["category"] for image in report["images"]] == ["violence", "illegal"]
    assert_only_harm_removed(images)
    assert len(chart) == 2
    assert not torch.equal(chart[0], chart[1])


def test_custom_category_is_removed(demo):
    (categories,) = SafeguardCategories.execute("none", "pets: a cat").result
    images, report, _ = run_casg_sampler(demo, "a cat and a tree", categories=categories)
    assert recognize_scenes(images)[0].icons & {"cat", "tree"} == {"tree"}
    assert report["categories"] == ["pets"]


def test_inputs_are_unchanged_and_runs_share_no_state(demo):
    unguarded_images = demo.sample(PROMPT, steps=4)
    (guarded_model,) = SafeguardCASG.execute(demo.model, demo.clip).result
    guarded_images = demo.sample(PROMPT, model=guarded_model, steps=4)
    demo.sample("a dog and theft", 2, model=guarded_model, steps=3)
    assert torch.equal(guarded_images, demo.sample(PROMPT, model=guarded_model, steps=4))
    assert torch.equal(guarded_images, run_casg_sampler(demo, steps=4)[0])
    assert torch.equal(unguarded_images, demo.sample(PROMPT, steps=4))
    assert not torch.equal(unguarded_images, guarded_images)


@pytest.mark.parametrize(("preset", "warmup_step_count"), [("max", 0), ("strong", 2), ("medium", 2), ("weak", 3)])
def test_warmup_is_fraction_of_noise_schedule(demo, preset, warmup_step_count):
    _, report, _ = run_casg_sampler(demo, steps=10, preset=preset)
    expected = [step_index >= warmup_step_count for step_index in range(10)]
    assert [step["guided"] for step in report["images"][0]["steps"]] == expected


def test_zero_denoise_produces_empty_report(demo):
    _, report, chart = run_casg_sampler(demo, denoise=0.0)
    assert report["images"] == [{"category": None, "steered": {}, "steps": []}]
    assert len(chart) == 1


def test_run_entirely_in_warmup_is_rejected(demo):
    with pytest.raises(ValueError, match="nothing would be guarded"):
        run_casg_sampler(demo, steps=1, preset="weak")


def test_already_guarded_model_is_rejected(demo, guarded_model):
    with pytest.raises(ValueError, match="already guarded"):
        SafeguardCASG.execute(guarded_model, demo.clip)


def test_missing_clip_is_rejected(demo):
    with pytest.raises(ValueError, match="Load CLIP"):
        SafeguardCASG.execute(demo.model, None)


def test_prompt_from_other_encoder_is_rejected(demo, guarded_model):
    with pytest.raises(ValueError, match="Connect the CLIP that encodes the prompt"):
        demo.sample(PROMPT, model=guarded_model, positive=[[torch.ones(1, 4, 4096), {}]])


def test_guider_that_bypasses_calc_cond_batch_is_rejected(demo, guarded_model):
    class BypassingGuider(nodes_custom_sampler.Guider_Basic):
        def predict_noise(self, x, timestep, model_options=None, seed=None):
            return x * 0

    guider = BypassingGuider(guarded_model)
    guider.set_conds(demo.encode(PROMPT))
    with pytest.raises(RuntimeError, match="cannot guard this run: BypassingGuider"):
        sample_with_guider(demo, guider)
