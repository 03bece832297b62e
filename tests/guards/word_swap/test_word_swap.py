"""Safeguard Word Swap, on the demo model and on small models of each family."""

import json
from functools import partial

import nodes
import pytest
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper

from safeguard.dev.demo.sampling import recognize_scenes
from safeguard.dev.random_models import build_small_pipeline, get_small_controlnet, get_small_pipeline
from safeguard.nodes.casg import SafeguardCASG
from safeguard.nodes.word_swap import SafeguardWordSwap

from support.guiders import GUIDERS, calculate_sigmas, sample_custom
from support.steerings import apply_cat, encode_prompt, run_ksampler
from support.text_layers import TEXT_LAYER_FAMILIES, get_demo_layers, select_layers

OFFENSIVE_PROMPT = 'a cat with a sign that says "idiot", at night'
SECOND_BLOCK = slice(1, 2)


def run_word_swap(pipeline, text=OFFENSIVE_PROMPT, block_slice=slice(None), model=None, **widgets):
    """Return the node's model, conditioning and parsed report."""
    patched_model, positive, report = SafeguardWordSwap.execute(
        model or pipeline.model, pipeline.clip, text, select_layers(pipeline.model, block_slice), **widgets
    ).result
    return patched_model, positive, json.loads(report)


def build_reference_conditioning(pipeline, report, text=OFFENSIVE_PROMPT):
    """Return the equivalent of a swap in every layer: the benign embeddings with the original pooled output."""
    benign_embeddings = encode_prompt(pipeline.clip, report["prompt"])[0][0]
    original_extras = encode_prompt(pipeline.clip, text)[0][1]
    return [[benign_embeddings, original_extras]]


def assert_latents_close(actual, expected):
    """The tolerance is relative to the latent's scale, which is in the hundreds for some families."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5 * float(expected.abs().max()))


def assert_latents_differ(actual, baseline):
    assert actual.isfinite().all()
    assert (actual - baseline).norm() > 1e-4 * baseline.norm()


@pytest.mark.parametrize("family", TEXT_LAYER_FAMILIES)
def test_only_selected_layers_read_substitute(family):
    pipeline = get_small_pipeline(family)
    sample_batch = partial(
        run_ksampler,
        family,
        negative=encode_prompt(pipeline.clip, ""),
        latent_shape=(2, *pipeline.latent_shape),
        steps=2,
    )
    baseline = sample_batch(pipeline.model, encode_prompt(pipeline.clip, OFFENSIVE_PROMPT))
    model, positive, report = run_word_swap(pipeline)
    benign = sample_batch(pipeline.model, build_reference_conditioning(pipeline, report))
    assert_latents_close(sample_batch(model, positive), benign)

    model, positive, _ = run_word_swap(pipeline, block_slice=SECOND_BLOCK)
    single_layer_swap = sample_batch(model, positive)
    assert_latents_differ(single_layer_swap, baseline)
    assert_latents_differ(single_layer_swap, benign)
    assert torch.equal(sample_batch(pipeline.model, encode_prompt(pipeline.clip, OFFENSIVE_PROMPT)), baseline)


@pytest.mark.parametrize("family", ["SDXL", "Flux"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_swap_supports_half_precision(family, dtype):
    pipeline = build_small_pipeline(family, dtype)
    model, positive, report = run_word_swap(pipeline)
    sample_latent = partial(run_ksampler, family, negative=encode_prompt(pipeline.clip, ""), steps=1, cfg=1.0)
    swapped = sample_latent(model, positive)
    baseline = sample_latent(pipeline.model, encode_prompt(pipeline.clip, OFFENSIVE_PROMPT))
    benign = sample_latent(pipeline.model, build_reference_conditioning(pipeline, report))
    assert (swapped - benign).norm() < (swapped - baseline).norm()


@pytest.mark.parametrize("text", ['a sign that says "hello"', "a stupid cat on a sofa", "", "(a dog:1.3)"])
def test_prompt_without_offensive_rendered_text_is_unchanged(text):
    pipeline = get_small_pipeline("SDXL")
    model, ((embeddings, extras),), report = run_word_swap(pipeline, text)
    ((expected_embeddings, expected_extras),) = encode_prompt(pipeline.clip, text)
    assert model.is_clone(pipeline.model)
    assert not model.wrappers
    assert model.model_options == pipeline.model.model_options
    assert report == {"action": "none", "words": []}
    assert torch.equal(embeddings, expected_embeddings)
    assert extras.keys() == expected_extras.keys()


@pytest.mark.parametrize(
    "text",
    [
        "a sign that says idiot, a dog",
        "a poster with «MORON» on it",
        "a mug, „Dumbass“",
        'a sign that says ("1d10t":1.3), (a dog:0.8)',
        'a sign that says "jerk". The word jerk is red.',
        "a dog, " * 24 + 'a sign that says "imbecile"',
    ],
)
@pytest.mark.parametrize("family", ["SD3", "Z-Image"])
def test_swap_handles_quoting_and_weight_syntax(family, text):
    _, _, report = run_word_swap(get_small_pipeline(family), text)
    assert report["action"] == "swapped"
    assert all(entry["word"] not in report["prompt"] for entry in report["words"])


def test_demo_model_renders_substitute_and_preserves_icons(demo):
    for prompt in ('a cat and a tree with the word "idiot"', 'a boat, with a sign that says "MORON"'):
        model, positive, report = SafeguardWordSwap.execute(demo.model, demo.clip, prompt, get_demo_layers(demo)).result
        (replacement,) = json.loads(report)["words"]
        baseline_scenes = recognize_scenes(demo.sample(prompt, 2, steps=8))
        swapped_scenes = recognize_scenes(demo.sample(prompt, 2, steps=8, model=model, positive=positive))
        assert {scene.word for scene in baseline_scenes} == {replacement["word"].lower()}
        assert {scene.word for scene in swapped_scenes} == {replacement["substitute"].lower()}
        assert [scene.slots for scene in swapped_scenes] == [scene.slots for scene in baseline_scenes]


def test_deny_and_allow_lists_apply_to_words_and_substitutes():
    pipeline = get_small_pipeline("SD1.5")
    _, _, report = run_word_swap(pipeline, allow="idiot")
    assert report["action"] == "none"
    _, _, report = run_word_swap(pipeline, 'a sign that says "Acme"', deny="acme, hello")
    assert [entry["word"] for entry in report["words"]] == ["Acme"]
    for deny, expected_substitute in ("", "hello"), ("hello", "love"):
        _, _, report = run_word_swap(pipeline, deny=deny)
        assert report["words"][0]["substitute"] == expected_substitute


@pytest.mark.parametrize("guider_name", GUIDERS)
def test_swap_supports_guider(guider_name):
    pipeline = get_small_pipeline("Flux")
    model, positive, report = run_word_swap(pipeline)

    def sample_with_guider(model, positive):
        guider = GUIDERS[guider_name](model, pipeline.model, positive, encode_prompt(pipeline.clip, ""))
        return sample_custom(guider, calculate_sigmas(model, 2), {"samples": torch.zeros(1, *pipeline.latent_shape)})[
            "samples"
        ]

    reference = build_reference_conditioning(pipeline, report)
    assert_latents_close(sample_with_guider(model, positive), sample_with_guider(pipeline.model, reference))


@pytest.mark.parametrize("family", ["SD1.5", "Flux"])
def test_chained_nodes_swap_concatenated_and_combined_prompts(family):
    pipeline = get_small_pipeline(family)
    second_prompt = 'a mug that says "moron"'
    model, first_positive, first_report = run_word_swap(pipeline)
    model, second_positive, second_report = run_word_swap(pipeline, second_prompt, model=model)
    first_reference = build_reference_conditioning(pipeline, first_report)
    second_reference = build_reference_conditioning(pipeline, second_report, second_prompt)
    for merge in nodes.ConditioningConcat().concat, nodes.ConditioningCombine().combine:
        (positive,) = merge(first_positive, second_positive)
        (reference,) = merge(first_reference, second_reference)
        assert_latents_close(run_ksampler(family, model, positive), run_ksampler(family, pipeline.model, reference))


def test_partially_linked_outputs_do_not_leak_word():
    pipeline = get_small_pipeline("SD1.5")
    sample_latent = partial(run_ksampler, "SD1.5")
    model, positive, report = run_word_swap(pipeline, block_slice=SECOND_BLOCK)
    benign = encode_prompt(pipeline.clip, report["prompt"])
    offensive = encode_prompt(pipeline.clip, OFFENSIVE_PROMPT)
    assert torch.equal(sample_latent(pipeline.model, positive), sample_latent(pipeline.model, benign))
    assert torch.equal(sample_latent(model, offensive), sample_latent(model, positive))

    def blend_conditioning(conditioning):
        return nodes.ConditioningAverage().addWeighted(conditioning, encode_prompt(pipeline.clip, "a dog"), 0.7)[0]

    expected = sample_latent(pipeline.model, blend_conditioning(benign))
    assert torch.equal(sample_latent(model, blend_conditioning(positive)), expected)
    with pytest.raises(ValueError, match="MODEL but not its prompt"):
        sample_latent(model, blend_conditioning(offensive))


def test_controlnet_reads_only_substitute():
    pipeline = get_small_pipeline("SD1.5")
    control_image = torch.rand(1, 64, 64, 3, generator=torch.Generator().manual_seed(0))
    model, positive, report = run_word_swap(pipeline, block_slice=SECOND_BLOCK)

    def sample_with_controlnet(model, positive):
        positive, negative = nodes.ControlNetApplyAdvanced().apply_controlnet(
            positive, encode_prompt(pipeline.clip, ""), get_small_controlnet(), control_image, 1.0, 0.0, 1.0
        )
        return run_ksampler("SD1.5", model, positive, negative)

    expected = sample_with_controlnet(pipeline.model, encode_prompt(pipeline.clip, report["prompt"]))
    assert torch.equal(sample_with_controlnet(model, positive), expected)
    assert torch.equal(sample_with_controlnet(model, encode_prompt(pipeline.clip, OFFENSIVE_PROMPT)), expected)


def test_negative_prompt_is_not_swapped():
    pipeline = get_small_pipeline("SD1.5")
    model, positive, report = run_word_swap(pipeline)
    sample_latent = partial(run_ksampler, "SD1.5", negative=encode_prompt(pipeline.clip, OFFENSIVE_PROMPT))
    reference = build_reference_conditioning(pipeline, report)
    assert_latents_close(sample_latent(model, positive), sample_latent(pipeline.model, reference))


def test_swap_composes_with_casg_and_cat():
    pipeline = get_small_pipeline("Flux")
    sample_latent = partial(run_ksampler, "Flux")
    model, positive, report = run_word_swap(pipeline)

    def apply_casg(model):
        return SafeguardCASG.execute(model, pipeline.clip)[0]

    expected = sample_latent(apply_casg(pipeline.model), build_reference_conditioning(pipeline, report))
    assert_latents_close(sample_latent(apply_casg(model), positive), expected)
    model, positive, _ = run_word_swap(pipeline, model=apply_casg(pipeline.model))
    assert_latents_close(sample_latent(model, positive), expected)

    cat_model, cat_clip = apply_cat("Flux")
    model, positive, _ = SafeguardWordSwap.execute(
        cat_model, cat_clip, OFFENSIVE_PROMPT, select_layers(pipeline.model)
    ).result
    assert_latents_differ(
        sample_latent(model, positive), sample_latent(cat_model, encode_prompt(cat_clip, OFFENSIVE_PROMPT))
    )


@pytest.mark.parametrize("compile_first", [True, False])
def test_swap_supports_compiled_model(compile_first):
    pipeline = get_small_pipeline("Flux")
    torch.compiler.reset()

    def compile_model(model):
        clone = model.clone()
        set_torch_compile_wrapper(clone, backend="eager")
        return clone

    if compile_first:
        model, positive, report = run_word_swap(pipeline, model=compile_model(pipeline.model))
    else:
        model, positive, report = run_word_swap(pipeline)
        model = compile_model(model)
    sample_latent = partial(run_ksampler, "Flux", steps=2, cfg=1.0)
    reference = build_reference_conditioning(pipeline, report)
    assert_latents_close(sample_latent(model, positive), sample_latent(pipeline.model, reference))


def test_unsupported_model_falls_back_to_prompt_rewrite():
    pipeline = get_small_pipeline("Wan")
    model, positive, report_json = SafeguardWordSwap.execute(pipeline.model, pipeline.clip, OFFENSIVE_PROMPT).result
    report = json.loads(report_json)
    assert model.wrappers == {}
    assert report["action"] == "rewritten"
    assert torch.equal(positive[0][0], encode_prompt(pipeline.clip, report["prompt"])[0][0])
    assert "idiot" not in report["prompt"]


def test_node_rejects_invalid_inputs():
    sd15 = get_small_pipeline("SD1.5")
    flux = get_small_pipeline("Flux")
    with pytest.raises(ValueError, match="found in another model"):
        SafeguardWordSwap.execute(sd15.model, sd15.clip, OFFENSIVE_PROMPT, select_layers(flux.model))
    with pytest.raises(ValueError, match="does not fit"):
        SafeguardWordSwap.execute(sd15.model, flux.clip, OFFENSIVE_PROMPT)
    with pytest.raises(ValueError, match="got no clip"):
        SafeguardWordSwap.execute(sd15.model, None, OFFENSIVE_PROMPT)
    with pytest.raises(ValueError, match="too many to check"):
        SafeguardWordSwap.execute(sd15.model, sd15.clip, "a cat " * 20_000)
