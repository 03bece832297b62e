"""CASG with patches that depend on the batch layout, with context windows, and with an autoregressive sampler."""

import comfy.samplers
import pytest
import torch
from comfy_extras import nodes_custom_sampler, nodes_lt
from comfy_extras.nodes_context_windows import ContextWindowsManualNode
from comfy_extras.nodes_easycache import EasyCacheNode
from comfy_extras.nodes_freelunch import FreeU_V2

from safeguard.dev.random_models import get_small_pipeline
from safeguard.guards.casg import patching as casg_patching
from safeguard.host.evaluation_counter import add_evaluation_counter
from safeguard.nodes.casg import SafeguardCASGSampler

from support.cancellation import (
    CANCELLATION_CONFIG,
    CATEGORY_PROMPT,
    assert_cancellation,
    build_sampler_inputs,
    encode_for_pipeline,
    run_casg_node,
    run_ksampler,
)
from support.guiders import GUIDERS, calculate_sigmas, sample_custom
from support.patch_imitations import (
    CACHE_INSTALLERS,
    add_batch_halving,
    add_cache,
    add_image_prompt,
    add_indexing_wrapper,
    add_required_input,
)


@pytest.mark.parametrize("cfg", [1.0, 4.0])
@pytest.mark.parametrize("add_patch", [add_image_prompt, add_indexing_wrapper, add_required_input])
def test_categories_are_patched_like_positive_prompt(add_patch, cfg):
    pipeline = get_small_pipeline("SD1.5")

    def sample_prompt(model, prompt):
        return run_ksampler(pipeline, prompt, batch_size=2, model=add_patch(model), cfg=cfg, steps=2)

    assert not torch.allclose(
        sample_prompt(pipeline.model, CATEGORY_PROMPT),
        run_ksampler(pipeline, batch_size=2, cfg=cfg, steps=2),
        rtol=1e-2,
    )
    assert_cancellation(pipeline, sample_prompt)


def test_patch_and_guard_commute():
    pipeline = get_small_pipeline("SD1.5")
    patch_first_latent = run_ksampler(
        pipeline, model=run_casg_node(pipeline, add_image_prompt(pipeline.model)), steps=2
    )
    assert torch.equal(
        patch_first_latent, run_ksampler(pipeline, model=add_image_prompt(run_casg_node(pipeline)), steps=2)
    )


def test_diagnose_does_not_change_image_on_patched_model():
    pipeline = get_small_pipeline("SD1.5")
    sampler_inputs = build_sampler_inputs(pipeline, model=add_image_prompt(pipeline.model), steps=1)
    default_output, diagnosis_output = (
        SafeguardCASGSampler.execute(
            clip=pipeline.clip, categories=CANCELLATION_CONFIG.categories, diagnose=diagnose, **sampler_inputs
        )
        for diagnose in (False, True)
    )
    assert torch.equal(default_output[0]["samples"], diagnosis_output[0]["samples"])
    assert "diagnosis" in diagnosis_output[1]


@pytest.mark.parametrize("cfg", [1.0, 4.0])
def test_cancellation_holds_with_batch_halving_patch(cfg):
    pipeline = get_small_pipeline("Wan")

    def sample_prompt(model, prompt):
        return run_ksampler(pipeline, prompt, model=add_batch_halving(model), cfg=cfg, steps=2)

    assert not torch.allclose(
        sample_prompt(pipeline.model, CATEGORY_PROMPT), run_ksampler(pipeline, cfg=cfg, steps=2), rtol=1e-2
    )
    assert_cancellation(pipeline, sample_prompt)


def test_index_dependent_patch_costs_one_pass_per_text():
    pipeline = get_small_pipeline("SD1.5")
    model, batch_sizes = add_evaluation_counter(
        casg_patching.apply_casg(add_image_prompt(pipeline.model), pipeline.clip, CANCELLATION_CONFIG)
    )
    run_ksampler(pipeline, model=model, steps=2)
    layout_probe_sizes = [1, 2, 1]
    assert batch_sizes == layout_probe_sizes + 2 * [1, 1, 2]


@pytest.mark.parametrize("cfg", [1.0, 4.0])
@pytest.mark.parametrize("extension_point", CACHE_INSTALLERS)
def test_cache_stores_only_guider_predictions(extension_point, cfg):
    pipeline = get_small_pipeline("Wan")
    unguarded_model, unguarded_cache = add_cache(pipeline.model, extension_point)
    run_ksampler(pipeline, model=unguarded_model, cfg=cfg)
    records = []
    guarded_model, cache = add_cache(
        casg_patching.apply_casg(pipeline.model, pipeline.clip, CANCELLATION_CONFIG, records.append), extension_point
    )
    run_ksampler(pipeline, model=guarded_model, cfg=cfg)
    # The category is the prompt, so any cached prediction among the three would lower their cosine.
    assert [float(step.cosines) for step in records[0].steps] == pytest.approx([1] * 4, abs=1e-4)
    assert cache.hit_count == unguarded_cache.hit_count > 0
    assert cache.texts_by_index.keys() == unguarded_cache.texts_by_index.keys()
    for index, texts in cache.texts_by_index.items():
        assert all(torch.allclose(text, unguarded_cache.texts_by_index[index][0], atol=1e-4) for text in texts)


def test_cache_that_cannot_be_bypassed_raises_error():
    pipeline = get_small_pipeline("Wan")
    model, _ = add_cache(run_casg_node(pipeline), "function wrapper")
    cached_call = model.model_options["model_function_wrapper"]
    model.set_model_unet_function_wrapper(lambda apply_model, call: 0.8 * cached_call(apply_model, call))
    with pytest.raises(RuntimeError, match=r"text does not reach this WAN21 model.*node that caches"):
        run_ksampler(pipeline, model=model, steps=2)


def test_easycache_skips_steps_on_guarded_patched_model(caplog):
    pipeline = get_small_pipeline("SD1.5")

    def sample_prompt(model, prompt):
        (model,) = EasyCacheNode.execute(add_image_prompt(model), 0.35, 0.15, 0.95, False).result
        return run_ksampler(pipeline, prompt, model=model, steps=12)

    with caplog.at_level("INFO"):
        assert_cancellation(pipeline, sample_prompt, tolerance=0.3)
    assert "skipped 0/12" not in caplog.messages[-1]


def test_stock_patch_uses_separate_passes_without_extra_evaluations():
    """InfiniteTalk's attention patch, for example, fails on a larger batch."""
    pipeline = get_small_pipeline("SD1.5")
    (patched_model,) = FreeU_V2.execute(pipeline.model, 1.3, 1.4, 0.9, 0.2).result

    def record_batch_sizes(model):
        counting_model, batch_sizes = add_evaluation_counter(run_casg_node(pipeline, model))
        run_ksampler(pipeline, model=counting_model, steps=2)
        return batch_sizes

    unpatched_sizes = record_batch_sizes(pipeline.model)
    patched_sizes = record_batch_sizes(patched_model)
    assert sum(unpatched_sizes) == sum(patched_sizes)
    assert max(unpatched_sizes) > max(patched_sizes) == 2


def add_context_windows(model, length, dim, **options):
    defaults = {
        "context_overlap": 1,
        "context_schedule": "standard_static",
        "context_stride": 1,
        "closed_loop": False,
        "fuse_method": "pyramid",
        "freenoise": True,
    }
    return ContextWindowsManualNode.execute(model, context_length=length, dim=dim, **defaults | options)[0]


@pytest.mark.parametrize(
    ("family", "shape", "dim", "length", "add_patch"),
    [
        ("Wan", (1, 16, 5, 4, 4), 2, 3, None),
        ("Wan", (1, 16, 2, 4, 4), 2, 3, None),
        ("Wan", (1, 16, 5, 4, 4), 2, 3, add_indexing_wrapper),
        ("SD1.5", (5, 4, 8, 8), 0, 3, None),
    ],
    ids=["video", "single window", "patched model", "batch dimension"],
)
def test_cancellation_holds_with_context_windows(family, shape, dim, length, add_patch):
    pipeline = get_small_pipeline(family)

    def sample_prompt(model, prompt):
        model = add_context_windows(add_patch(model) if add_patch else model, length, dim)
        return run_ksampler(pipeline, prompt, model=model, latent_image={"samples": torch.zeros(shape)}, steps=2)

    assert_cancellation(pipeline, sample_prompt)
    assert not torch.allclose(
        sample_prompt(run_casg_node(pipeline), CATEGORY_PROMPT),
        sample_prompt(pipeline.model, CATEGORY_PROMPT),
        rtol=1e-2,
    )


def test_cancellation_holds_with_one_prompt_per_context_window():
    pipeline = get_small_pipeline("Wan")

    def sample_prompt(model, prompt):
        model = add_context_windows(model, 3, 2, split_conds_to_windows=True)
        latent = {"samples": torch.zeros(1, 16, 5, 4, 4)}
        return run_ksampler(
            pipeline, model=model, positive=2 * encode_for_pipeline(pipeline, prompt), latent_image=latent, steps=2
        )

    assert_cancellation(pipeline, sample_prompt)


@pytest.mark.skipif(not hasattr(nodes_lt, "Guider_LTXAVDualCFG"), reason="This ComfyUI version lacks this guider.")
def test_correction_uses_video_cfg_of_audio_video_guider():
    pipeline = get_small_pipeline("LTX-2.3")

    def sample_prompt(model, prompt):
        guider = nodes_lt.Guider_LTXAVDualCFG(model)
        guider.set_conds(encode_for_pipeline(pipeline, prompt), encode_for_pipeline(pipeline, ""))
        guider.set_cfg(2.0, 7.0)
        return sample_custom(guider, calculate_sigmas(model, 1), pipeline.build_empty_latent())["samples"].unbind()[0]

    assert_cancellation(pipeline, sample_prompt)


def test_autoregressive_sampler_uses_separate_attention_cache_per_text():
    pipeline = get_small_pipeline("Wan 2.1 Causal")
    sampler = comfy.samplers.ksampler("ar_video", {"num_frame_per_block": 2})

    def sample_prompt(model, prompt, frame_count=2):
        guider = GUIDERS["Basic"](model, None, encode_for_pipeline(pipeline, prompt), None)
        latent = {"samples": torch.zeros(1, 16, frame_count, 4, 4)}
        noise = nodes_custom_sampler.Noise_RandomNoise(0)
        outputs = nodes_custom_sampler.SamplerCustomAdvanced.execute(
            noise, guider, sampler, calculate_sigmas(model, 3), latent
        )
        return outputs[0]["samples"]

    assert_cancellation(pipeline, sample_prompt)
    # Later blocks attend to frames that were cached under the prompt, so they cancel only in part.
    assert_cancellation(pipeline, lambda model, prompt: sample_prompt(model, prompt, frame_count=5), tolerance=0.5)
