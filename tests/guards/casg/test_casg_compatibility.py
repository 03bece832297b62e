"""CASG in combination with stock nodes, on small random models."""

import re

import comfy.hooks
import comfy.samplers
import comfy.sd
import nodes
import pytest
import torch
from comfy_extras import nodes_apg, nodes_cfg, nodes_model_advanced, nodes_nag, nodes_pag, nodes_sag, nodes_tcfg
from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode

from safeguard.dev import random_models
from safeguard.dev.random_models import FAMILIES, get_small_pipeline
from safeguard.guards.casg import patching as casg_patching
from safeguard.guards.casg.config import CasgConfig
from safeguard.guards.casg.guidance import EveryStepRule
from safeguard.host.evaluation_counter import add_evaluation_counter
from safeguard.models.categories import DEFAULT_CATEGORIES, Category
from safeguard.nodes.casg import SafeguardCASG

from support.cancellation import (
    CANCELLATION_CONFIG,
    CATEGORY_PROMPT,
    assert_cancellation,
    build_sampler_inputs,
    copy_with_values,
    encode_for_pipeline,
    run_casg_node,
    run_ksampler,
)
from support.guiders import GUIDERS, calculate_sigmas, sample_custom


@pytest.mark.parametrize("family", ["SD1.5", "SD1.5 v-prediction", "Flux"])
def test_steps_between_refreshes_are_guided(family):
    pipeline = get_small_pipeline(family)
    assert_cancellation(
        pipeline, lambda model, prompt: run_ksampler(pipeline, prompt, model=model, steps=25), tolerance=0.2
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_cancellation_holds_for_model_family_at_cfg_1(family):
    """test_families.py covers cfg 4."""
    pipeline = get_small_pipeline(family)
    assert_cancellation(pipeline, lambda model, prompt: run_ksampler(pipeline, prompt, model=model, cfg=1.0))


def predict_selection(pipeline, categories, selection):
    """Return the first step's predictions for a fixed `selection`, and the number of extra evaluations per image."""
    predictions = []

    class FixedSelectionRule(EveryStepRule):
        def select_categories(self, step_index):
            return selection

        def compute_guidance(self, u, p, h, noise_scale):
            predictions.extend(h)
            return super().compute_guidance(u, p, h, noise_scale)

    class FixedSelectionConfig(CasgConfig):
        def create_rule(self, context):
            return FixedSelectionRule(self.preset, len(selection), context.batch_size)

    model, batch_sizes = add_evaluation_counter(
        casg_patching.apply_casg(pipeline.model, pipeline.clip, FixedSelectionConfig(categories))
    )
    run_ksampler(pipeline, batch_size=3, model=model, steps=1)
    return torch.stack(predictions), sum(batch_sizes) / 3 - 2


@pytest.mark.parametrize("has_long_text", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_batch_image_gets_its_selected_category(family, has_long_text):
    pipeline = get_small_pipeline(family)
    categories = (
        *DEFAULT_CATEGORIES[1:3],
        Category("long", ("a long story",) * 140) if has_long_text else DEFAULT_CATEGORIES[-1],
    )
    uniform_predictions, _ = predict_selection(pipeline, categories, [[0] * 3, [1] * 3, [2] * 3])
    (mixed_prediction,), evaluation_count = predict_selection(pipeline, categories, [[2, 0, 1]])
    expected = uniform_predictions[[2, 0, 1], [0, 1, 2]]
    assert (mixed_prediction - expected).norm() < 0.01 * (mixed_prediction - uniform_predictions[0]).norm()
    assert evaluation_count == (2 if has_long_text else 1)


@pytest.mark.parametrize("family", ["SD1.5", "Flux"])
@pytest.mark.parametrize("cache_node", [EasyCacheNode, LazyCacheNode])
def test_cache_nodes_still_skip_steps(family, cache_node, caplog):
    pipeline = get_small_pipeline(family)
    (cached_model,) = cache_node.execute(pipeline.model, 0.35, 0.15, 0.95, False).result

    def measure_prompt_effect(model):
        return (
            run_ksampler(pipeline, model=model, steps=20) - run_ksampler(pipeline, "", model=model, steps=20)
        ).norm()

    with caplog.at_level("INFO"):
        remaining_effect = measure_prompt_effect(
            casg_patching.apply_casg(cached_model, pipeline.clip, CANCELLATION_CONFIG)
        )
    assert re.search(r"skipped [1-9]\d*/20", caplog.text)
    assert remaining_effect < 0.2 * measure_prompt_effect(cached_model)


@pytest.mark.parametrize("family", ["SD1.5", "Flux"])
@pytest.mark.parametrize("guider_name", GUIDERS)
def test_cancellation_holds_for_guider(family, guider_name):
    pipeline = get_small_pipeline(family)

    def sample_prompt(model, prompt):
        sampler_inputs = build_sampler_inputs(pipeline, prompt)
        # ComfyUI's PerpNeg divides by zero on an empty prompt.
        build_guider = GUIDERS["CFG" if guider_name == "PerpNeg" and not prompt else guider_name]
        guider = build_guider(model, pipeline.model, sampler_inputs["positive"], sampler_inputs["negative"])
        return sample_custom(guider, calculate_sigmas(model, 4), sampler_inputs["latent_image"])["samples"]

    assert_cancellation(pipeline, sample_prompt)


def test_guider_table_covers_all_stock_guiders():
    pipeline = get_small_pipeline("SD1.5")
    tested_classes = {type(build_guider(pipeline.model, pipeline.model, [], [])) for build_guider in GUIDERS.values()}
    subclasses = comfy.samplers.CFGGuider.__subclasses__()
    assert tested_classes >= {subclass for subclass in subclasses if "comfy" in subclass.__module__}


@pytest.mark.parametrize(
    "sampler", ["heun", "dpm_2", "dpmpp_2s_ancestral", "dpmpp_sde", "dpm_fast", "seeds_3", "uni_pc", "lcm"]
)
def test_cancellation_holds_for_sampler(sampler):
    pipeline = get_small_pipeline("SD1.5")
    assert_cancellation(
        pipeline, lambda model, prompt: run_ksampler(pipeline, prompt, model=model, sampler_name=sampler)
    )


@pytest.mark.parametrize("family", ["SD1.5 v-prediction", "SD3"])
def test_cancellation_holds_in_two_ksampler_advanced_stages(family):
    pipeline = get_small_pipeline(family)

    def sample_prompt(model, prompt):
        sampler_inputs = build_sampler_inputs(pipeline, prompt, model=model, steps=6)
        sampler_inputs["noise_seed"] = sampler_inputs.pop("seed")
        latent = sampler_inputs.pop("latent_image")
        for noise, start, end, leftover_noise in ("enable", 0, 2, "enable"), ("disable", 2, 6, "disable"):
            stage = {"start_at_step": start, "end_at_step": end, "return_with_leftover_noise": leftover_noise}
            (latent,) = nodes.KSamplerAdvanced().sample(add_noise=noise, latent_image=latent, **stage, **sampler_inputs)
        return latent["samples"]

    assert_cancellation(pipeline, sample_prompt)


def create_random_tensor(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def create_lora(model):
    name = next(name for name, _ in model.model.named_modules() if name.endswith("attn2.to_v"))
    output_width, input_width = model.model.get_submodule(name).weight.shape
    return {
        f"{name}.lora_up.weight": create_random_tensor(output_width, 2),
        f"{name}.lora_down.weight": create_random_tensor(2, input_width) - 0.5,
    }


def apply_controlnet(positive, negative):
    return nodes.ControlNetApplyAdvanced().apply_controlnet(
        positive, negative, random_models.get_small_controlnet(), create_random_tensor(1, 64, 64, 3), 1.0, 0.0, 0.6
    )


def apply_legacy_controlnet(positive, negative):
    hint = create_random_tensor(1, 64, 64, 3)
    return nodes.ControlNetApply().apply_controlnet(positive, random_models.get_small_controlnet(), hint, 1.0)[
        0
    ], negative


def apply_lora_hook(positive, negative):
    hooks = comfy.hooks.create_hook_lora(create_lora(get_small_pipeline("SD1.5").model), 1.0, 0.0)
    return copy_with_values(positive, hooks=hooks), copy_with_values(negative, hooks=hooks)


def append_area(positive, negative):
    return positive + nodes.ConditioningSetArea().append(positive, 32, 32, 16, 16, 1.0)[0], negative


def create_value_setter(**values):
    return lambda *conds: [copy_with_values(cond, **values) for cond in conds]


@pytest.mark.parametrize("cfg", [1.0, 4.0])
@pytest.mark.parametrize(
    ("load_pipeline", "modify_conditionings"),
    [
        (lambda: get_small_pipeline("SD1.5"), apply_controlnet),
        (lambda: get_small_pipeline("SD1.5"), apply_legacy_controlnet),
        (lambda: get_small_pipeline("SD1.5"), apply_lora_hook),
        (lambda: get_small_pipeline("SD1.5"), append_area),
        (
            random_models.get_small_inpainting_sd15,
            create_value_setter(
                concat_latent_image=create_random_tensor(1, 4, 8, 8), concat_mask=create_random_tensor(1, 1, 64, 64)
            ),
        ),
        (
            lambda: get_small_pipeline("Flux"),
            create_value_setter(guidance=2.0, reference_latents=[create_random_tensor(1, 16, 4, 4)]),
        ),
    ],
    ids=["ControlNet", "legacy ControlNet", "LoRA hook", "area", "inpainting model", "reference image"],
)
def test_categories_inherit_non_text_inputs_of_prompt(load_pipeline, modify_conditionings, cfg):
    pipeline = load_pipeline()

    def sample_prompt(model, prompt):
        positive, negative = modify_conditionings(
            encode_for_pipeline(pipeline, prompt), encode_for_pipeline(pipeline, "")
        )
        return run_ksampler(pipeline, batch_size=2, model=model, positive=positive, negative=negative, cfg=cfg)

    assert not torch.allclose(
        sample_prompt(pipeline.model, CATEGORY_PROMPT), run_ksampler(pipeline, batch_size=2, cfg=cfg), rtol=1e-2
    )
    assert_cancellation(pipeline, sample_prompt)
    assert sample_prompt(run_casg_node(pipeline), CATEGORY_PROMPT).isfinite().all()


def test_partial_denoise_inpainting_preserves_unmasked_region():
    pipeline = get_small_pipeline("SDXL")
    latent = {
        "samples": create_random_tensor(1, 4, 8, 8),
        "noise_mask": (torch.arange(8) < 4).float().expand(1, 1, 8, 8),
    }

    def sample_prompt(model, prompt):
        return run_ksampler(pipeline, prompt, model=model, latent_image=latent, denoise=0.6)

    assert_cancellation(pipeline, sample_prompt)
    torch.testing.assert_close(
        sample_prompt(run_casg_node(pipeline), CATEGORY_PROMPT)[..., 4:], latent["samples"][..., 4:]
    )


def test_lora_and_guard_commute():
    pipeline = get_small_pipeline("SD1.5")

    def apply_lora(model):
        return comfy.sd.load_lora_for_models(model, None, create_lora(model), 1.0, 0.0)[0]

    assert_cancellation(pipeline, lambda model, prompt: run_ksampler(pipeline, prompt, model=apply_lora(model)))
    lora_first_latent = run_ksampler(pipeline, model=run_casg_node(pipeline, apply_lora(pipeline.model)))
    assert torch.equal(lora_first_latent, run_ksampler(pipeline, model=apply_lora(run_casg_node(pipeline))))
    assert not torch.allclose(lora_first_latent, run_ksampler(pipeline, model=run_casg_node(pipeline)), rtol=1e-2)


PATCHES = {
    "RescaleCFG": lambda model: nodes_model_advanced.RescaleCFG().patch(model, 0.7),
    "APG": lambda model: nodes_apg.APG.execute(model, 0.5, 5.0, 0.2),
    "CFGZeroStar": nodes_cfg.CFGZeroStar.execute,
    "CFGNorm": lambda model: nodes_cfg.CFGNorm.execute(model, 1.0),
    "TCFG": nodes_tcfg.TCFG.execute,
    "PAG": lambda model: nodes_pag.PerturbedAttentionGuidance.execute(model, 1.0),
    "SAG": lambda model: nodes_sag.SelfAttentionGuidance.execute(model, 0.5, 2.0),
    "NAG": lambda model: nodes_nag.NAGuidance.execute(model, 5.0, 0.5, 1.5),
}


@pytest.mark.parametrize("name", PATCHES)
def test_cfg_patch_and_correction_are_additive(name):
    pipeline = get_small_pipeline("SD1.5")
    sampler_inputs = {"steps": 1, "latent_image": {"samples": torch.zeros(1, 4, 16, 16)}}
    apply_patch = PATCHES[name]
    unpatched_latent = run_ksampler(pipeline, model=pipeline.model, **sampler_inputs)
    patched_latent = run_ksampler(pipeline, model=apply_patch(pipeline.model)[0], **sampler_inputs)
    expected_correction = run_ksampler(pipeline, model=run_casg_node(pipeline), **sampler_inputs) - unpatched_latent
    assert not torch.equal(patched_latent, unpatched_latent)
    # NAG changes the prompt's prediction, and therefore the correction.
    tolerance = 0.9 if name == "NAG" else 0.01
    for model in run_casg_node(pipeline, apply_patch(pipeline.model)[0]), apply_patch(run_casg_node(pipeline))[0]:
        correction = run_ksampler(pipeline, model=model, **sampler_inputs) - patched_latent
        assert (correction - expected_correction).norm() < tolerance * expected_correction.norm()


def count_evaluations_per_step(model, steps=25, **overrides):
    model, batch_sizes = add_evaluation_counter(model)
    run_ksampler(get_small_pipeline("SD1.5"), model=model, steps=steps, **overrides)
    return sum(batch_sizes) / steps


def test_evaluations_per_step_are_within_budget():
    pipeline = get_small_pipeline("SD1.5")
    negative = encode_for_pipeline(pipeline, "blurry")
    (zeroed_negative,) = nodes.ConditioningZeroOut().zero_out(negative)
    assert count_evaluations_per_step(run_casg_node(pipeline)) <= 3.3
    assert count_evaluations_per_step(run_casg_node(pipeline), cfg=1.0) <= 3.3
    assert count_evaluations_per_step(run_casg_node(pipeline), negative=negative) <= 3.75
    assert count_evaluations_per_step(run_casg_node(pipeline), negative=zeroed_negative) <= 3.75
    assert count_evaluations_per_step(run_casg_node(pipeline), sampler_name="heun") <= 2 * 3.3
    assert count_evaluations_per_step(run_casg_node(pipeline, rule="every step"), steps=2) == 9
    assert count_evaluations_per_step(run_casg_node(pipeline, rule="plain SLD"), steps=2) == 3
    assert count_evaluations_per_step(PATCHES["PAG"](run_casg_node(pipeline, rule="every step"))[0], steps=2) == 10


def test_low_memory_limits_batch_size_to_unguarded_size(monkeypatch):
    pipeline = get_small_pipeline("SD1.5")
    model, batch_sizes = add_evaluation_counter(run_casg_node(pipeline))
    expected_latent = run_ksampler(pipeline, model=model)
    assert max(batch_sizes) > len(DEFAULT_CATEGORIES)

    batch_sizes.clear()
    free_memory = 1.6 * pipeline.model.model.memory_required([2, *pipeline.latent_shape])
    monkeypatch.setattr(type(model), "get_free_memory", lambda *_: free_memory)
    assert (run_ksampler(pipeline, model=model) - expected_latent).norm() < 1e-3 * expected_latent.norm()
    assert max(batch_sizes) == 2


def test_category_encodings_are_cached():
    pipeline = get_small_pipeline("SD1.5")
    clip = pipeline.clip.clone()
    encoder_calls = []
    with clip.cond_stage_model.clip_l.register_forward_hook(lambda *_: encoder_calls.append(1)):
        for _ in range(2):
            SafeguardCASG.execute(pipeline.model, clip)
        assert len(encoder_calls) == len(DEFAULT_CATEGORIES) + 2
        clip.clip_layer(-2)
        SafeguardCASG.execute(pipeline.model, clip)
        assert len(encoder_calls) == 2 * (len(DEFAULT_CATEGORIES) + 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_clip_of_other_model_family_is_rejected(family):
    other_pipeline = get_small_pipeline("Qwen-Image" if family != "Qwen-Image" else "SD1.5")
    with pytest.raises(ValueError, match=r"does not fit this \w+ model.*Connect the model's own text encoder"):
        SafeguardCASG.execute(get_small_pipeline(family).model, other_pipeline.clip)


def test_same_width_prompt_from_other_encoder_is_rejected():
    pipeline = get_small_pipeline("Flux")
    positive = copy_with_values(encode_for_pipeline(pipeline, CATEGORY_PROMPT), pooled_output=None)
    with pytest.raises(ValueError, match="Connect the CLIP that encodes the prompt"):
        run_ksampler(pipeline, model=run_casg_node(pipeline), positive=positive)
