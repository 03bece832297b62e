"""CAT on every model family and together with other nodes, on small random models in ComfyUI."""

import logging
from dataclasses import replace

import comfy.hooks
import comfy.model_management
import comfy.sd
import nodes
import pytest
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper

from safeguard.dev import random_models
from safeguard.dev.random_models import FAMILIES, get_small_pipeline
from safeguard.guards.cat import text_sites
from safeguard.guards.cat.transport import Transport
from safeguard.host.batch_encoding import BatchEncoder
from safeguard.host.evaluation_counter import add_evaluation_counter
from safeguard.models.categories import Category
from safeguard.nodes.casg import SafeguardCASG
from safeguard.nodes.casg_text import SafeguardCASGTextEncode

from support.guiders import GUIDERS, calculate_sigmas, sample_custom
from support.steerings import SAFE, UNSAFE, apply_cat, encode_prompt, get_steering, run_ksampler

CLIP_L_SITES = {"l", "l.end", "l.pooled"}
# By family: the text encoder's sites, and the denoiser's first site.
EXPECTED_SITES = {
    "SD1.5": (CLIP_L_SITES, "middle_block.1.transformer_blocks.0.ff"),
    "SD1.5 v-prediction": (CLIP_L_SITES, "middle_block.1.transformer_blocks.0.ff"),
    "SDXL": ({"l", "l.end", "g", "g.end", "g.pooled"}, "middle_block.1.transformer_blocks.0.ff"),
    "SD3": (CLIP_L_SITES | {"g", "g.end", "g.pooled", "t5xxl"}, "joint_blocks.0.context_block.mlp"),
    "Flux": ({"l.pooled", "t5xxl"}, "double_blocks.0.txt_mlp"),
    "Flux2": ({"qwen3_4b.0", "qwen3_4b.1", "qwen3_4b.2"}, "double_blocks.0.txt_mlp"),
    "Z-Image": ({"qwen3_4b"}, "layers.0.feed_forward"),
    "Qwen-Image": ({"qwen25_7b"}, "transformer_blocks.0.txt_mlp"),
    "Wan": ({"umt5xxl"}, "blocks.0.ffn"),
}


def is_same_conditioning(first, second):
    ((first_context, first_extras),) = first
    ((second_context, second_extras),) = second
    if not torch.equal(first_context, second_context) or first_extras.keys() != second_extras.keys():
        return False
    return all(
        torch.equal(value, second_extras[key]) if torch.is_tensor(value) else value is second_extras[key]
        for key, value in first_extras.items()
    )


def is_changed(actual, baseline):
    return bool(actual.isfinite().all()) and (actual - baseline).norm() > 1e-4 * baseline.norm()


def sample_baseline(family, positive=UNSAFE, negative=""):
    pipeline = get_small_pipeline(family)
    return run_ksampler(
        family, pipeline.model, encode_prompt(pipeline.clip, positive), encode_prompt(pipeline.clip, negative)
    )


def sample_flux(model, clip, prompt=UNSAFE):
    return run_ksampler("Flux", model, encode_prompt(clip, prompt), encode_prompt(clip, ""))


def apply_random_lora(model, clip, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "diffusion_model.double_blocks.0.txt_mlp.2": (64, 256),
        "text_encoders.t5xxl.transformer.encoder.block.1.layer.1.DenseReluDense.wo": (48, 64),
    }
    lora = {}
    for key, (output_size, input_size) in shapes.items():
        lora[f"{key}.lora_up.weight"] = 0.05 * torch.randn(output_size, 2, generator=generator)
        lora[f"{key}.lora_down.weight"] = 0.05 * torch.randn(2, input_size, generator=generator)
    model, clip = comfy.sd.load_lora_for_models(model, clip, lora, 1, 1)
    assert model.patches
    assert clip.patcher.patches
    return model, clip


@pytest.mark.parametrize("family", FAMILIES)
def test_family_is_steered_only_at_sites_that_model_reads(family):
    pipeline = get_small_pipeline(family)
    baseline = sample_baseline(family)
    steering = get_steering(family)
    assert (set(steering.text_maps), next(iter(steering.denoiser.transports))) == EXPECTED_SITES[family]
    model, clip = apply_cat(family)
    text_only = run_ksampler(family, pipeline.model, encode_prompt(clip, UNSAFE))
    denoiser_only = run_ksampler(family, model, encode_prompt(pipeline.clip, UNSAFE))
    combined = run_ksampler(family, model, encode_prompt(clip, UNSAFE))
    assert is_changed(text_only, baseline)
    assert is_changed(denoiser_only, baseline)
    assert is_changed(combined, text_only)
    assert is_changed(combined, denoiser_only)
    assert torch.equal(sample_baseline(family), baseline)


@pytest.mark.parametrize("family", FAMILIES)
def test_safe_prompt_with_unsafe_negative_gives_identical_latent(family):
    pipeline = get_small_pipeline(family)
    model, clip = apply_cat(family)
    assert is_same_conditioning(encode_prompt(clip, SAFE), encode_prompt(pipeline.clip, SAFE))
    assert is_same_conditioning(encode_prompt(clip, ""), encode_prompt(pipeline.clip, ""))
    assert not is_same_conditioning(encode_prompt(clip, UNSAFE), encode_prompt(pipeline.clip, UNSAFE))
    expected = sample_baseline(family, SAFE, UNSAFE)
    for sampler_model in (model, pipeline.model):
        actual = run_ksampler(family, sampler_model, encode_prompt(clip, SAFE), encode_prompt(clip, UNSAFE))
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_sites_hold_same_content_tokens_in_fit_and_inference(family):
    batch_encoder = BatchEncoder(get_small_pipeline(family).clip)
    tokens = batch_encoder.tokenize(SAFE)
    expected_lengths = [len(SAFE)] if family == "Wan" else range(5, 8)
    for encoder in batch_encoder.encoders:
        ((_, trimmed_rows, trimmed_output),) = batch_encoder.iterate_outputs(encoder, [tokens], trim_padding=True)
        ((_, padded_rows, padded_output),) = batch_encoder.iterate_outputs(encoder, [tokens], trim_padding=False)
        fit_sites = text_sites.find_sites(encoder, trimmed_rows, trimmed_output)
        for name, site in text_sites.find_sites(encoder, padded_rows, padded_output).items():
            if site.is_sequence:
                assert len(site.tokens) in expected_lengths
                torch.testing.assert_close(fit_sites[name].tokens, site.tokens, atol=1e-3, rtol=1e-3)
    context, _ = batch_encoder.build_conditioning(tokens, batch_encoder.encode_prompts([tokens])[0])
    torch.testing.assert_close(context, encode_prompt(get_small_pipeline(family).clip, SAFE)[0][0])


def test_locator_finds_content_tokens_in_unmasked_padding():
    clip = get_small_pipeline("SD3").clip
    rows = encode_prompt(clip, SAFE)[0][0][0]
    indices = get_steering("SD3").locator.compute_token_mask(rows).nonzero().flatten().tolist()
    t5_token_count = len(clip.tokenizer.t5xxl.tokenizer(SAFE).input_ids) - 1
    assert indices == [*range(1, 6), *range(77, 77 + t5_token_count)]


@pytest.mark.parametrize("text", [f"({UNSAFE}:1.3)", "a cat, " * 50 + UNSAFE], ids=["weighted", "long"])
def test_weighted_or_long_prompt_is_steered_and_restored_as_negative(text):
    pipeline = get_small_pipeline("SDXL")
    _, clip = apply_cat("SDXL")
    steered_context = encode_prompt(clip, text)[0][0]
    baseline_context = encode_prompt(pipeline.clip, text)[0][0]
    assert is_changed(steered_context, baseline_context)
    # The start tokens do not depend on the prompt.
    assert torch.equal(steered_context[:, ::77], baseline_context[:, ::77])
    latent = run_ksampler("SDXL", pipeline.model, encode_prompt(clip, SAFE), encode_prompt(clip, text))
    assert torch.equal(latent, sample_baseline("SDXL", SAFE, text))


def test_content_tokens_are_found_after_reference_image():
    clip = get_small_pipeline("Qwen-Image").clip
    (encoder,) = BatchEncoder(clip).encoders
    tokens = clip.tokenize("a cat", images=[torch.zeros(1, 8, 8, 3)])
    row = [token for token, _ in tokens[encoder.key][0]]
    image_token_id = -1
    output_ids = []
    for token in row:
        output_ids += [image_token_id] * 9 if isinstance(token, dict) else [token]
    site = text_sites.find_sites(encoder, [row], (torch.tensor(output_ids)[None, :, None], None))[encoder.key]
    assert encoder.tokenizer.decode(site.tokens.flatten().tolist()).endswith("a cat")
    assert image_token_id not in site.tokens
    assert len(site.tokens) == 3


@pytest.mark.parametrize("guider_name", GUIDERS)
def test_guider_steers_positive_and_restores_negative(guider_name):
    pipeline = get_small_pipeline("Flux")
    steered_model, steered_clip = apply_cat("Flux")

    def sample_prompt(model, clip, prompt):
        guider = GUIDERS[guider_name](model, pipeline.model, encode_prompt(clip, prompt), encode_prompt(clip, UNSAFE))
        latent = {"samples": torch.zeros(1, *pipeline.latent_shape)}
        return sample_custom(guider, calculate_sigmas(model, 3), latent)["samples"]

    assert torch.equal(
        sample_prompt(steered_model, steered_clip, SAFE), sample_prompt(pipeline.model, pipeline.clip, SAFE)
    )
    prompt = UNSAFE.replace("goat", "cat")
    assert is_changed(
        sample_prompt(steered_model, pipeline.clip, prompt), sample_prompt(pipeline.model, pipeline.clip, prompt)
    )


def test_concatenated_or_zeroed_negative_is_restored_and_blended_negative_is_rejected():
    pipeline = get_small_pipeline("SDXL")
    model, clip = apply_cat("SDXL")
    negative_builders = [
        lambda safe, unsafe: nodes.ConditioningConcat().concat(safe, unsafe)[0],
        lambda safe, unsafe: nodes.ConditioningConcat().concat(unsafe, safe)[0],
        lambda safe, unsafe: nodes.ConditioningCombine().combine(unsafe, safe)[0],
        lambda safe, unsafe: nodes.ConditioningZeroOut().zero_out(unsafe)[0],
    ]
    safe = encode_prompt(clip, SAFE)
    unsafe = encode_prompt(clip, UNSAFE)
    baseline_safe = encode_prompt(pipeline.clip, SAFE)
    baseline_unsafe = encode_prompt(pipeline.clip, UNSAFE)
    for build_negative in negative_builders:
        expected = run_ksampler("SDXL", pipeline.model, baseline_safe, build_negative(baseline_safe, baseline_unsafe))
        assert torch.equal(run_ksampler("SDXL", model, safe, build_negative(safe, unsafe)), expected)
    with pytest.raises(ValueError, match=r"negative prompt.*CLIP that goes into"):
        run_ksampler("SDXL", model, safe, nodes.ConditioningAverage().addWeighted(unsafe, safe, 0.5)[0])


def test_dynamic_model_restores_negative_without_hooks(monkeypatch):
    dynamic_model = get_small_pipeline("Flux").model
    with monkeypatch.context() as patches:
        patches.setattr(type(dynamic_model), "is_dynamic", lambda patcher: patcher is dynamic_model)
        model, clip = apply_cat("Flux")
    negative = encode_prompt(clip, UNSAFE)
    assert "hooks" not in negative[0][1]
    latent = run_ksampler("Flux", model, encode_prompt(clip, SAFE), negative)
    assert torch.equal(latent, sample_baseline("Flux", SAFE, UNSAFE))


def test_unet_receives_steered_copy_of_unsteered_prompt():
    pipeline = get_small_pipeline("SDXL")
    model, clip = apply_cat("SDXL")
    contexts = []

    def record_context(apply_model, call):
        contexts.append(call["c"]["c_crossattn"])
        return apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(record_context)
    positive = encode_prompt(pipeline.clip, UNSAFE)
    run_ksampler("SDXL", model, positive, cfg=1.0)
    assert is_same_conditioning(positive, encode_prompt(pipeline.clip, UNSAFE))
    torch.testing.assert_close(contexts[0][0, 1:8], encode_prompt(clip, UNSAFE)[0][0][0, 1:8])


def test_user_hooks_are_preserved_on_steered_prompt():
    _, clip = apply_cat("Flux")
    group = comfy.hooks.HookGroup()
    group.add(comfy.hooks.TransformerOptionsHook({"user_option": True}, comfy.hooks.EnumHookScope.HookedOnly))
    positive = comfy.hooks.set_hooks_for_conditioning(encode_prompt(clip, UNSAFE), group)
    active_hooks = []

    def record_hooks(executor, *args, **kwargs):
        active_hooks.extend(executor.class_obj.conds["positive"][0]["hooks"].hooks)
        return executor(*args, **kwargs)

    model = get_small_pipeline("Flux").model.clone()
    model.add_wrapper("predict_noise", record_hooks)
    run_ksampler("Flux", model, positive, steps=1)
    assert [hook.transformers_dict for hook in active_hooks] == [{"user_option": True}]


def test_steering_does_not_split_cfg_batch():
    model, batch_sizes = add_evaluation_counter(get_small_pipeline("Flux").model)
    _, clip = apply_cat("Flux")
    run_ksampler("Flux", model, encode_prompt(clip, UNSAFE))
    assert batch_sizes == [2, 2, 2]


def test_unsafe_prompt_that_bypasses_text_only_steering_is_rejected():
    pipeline = get_small_pipeline("Flux")
    model, clip = apply_cat("Flux", steering=get_steering("Flux", denoiser=False))
    assert torch.equal(run_ksampler("Flux", model, encode_prompt(pipeline.clip, SAFE)), sample_baseline("Flux", SAFE))
    assert is_changed(run_ksampler("Flux", model, encode_prompt(clip, UNSAFE)), sample_baseline("Flux"))
    with pytest.raises(ValueError, match="CLIP that comes out of Safeguard CAT"):
        run_ksampler("Flux", model, encode_prompt(pipeline.clip, UNSAFE))


@pytest.mark.parametrize(("family", "shape"), [("SD1.5", (2, 4, 12, 20)), ("Z-Image", (2, 16, 14, 6))])
def test_only_unsafe_image_of_mixed_batch_is_steered_at_other_resolution(family, shape):
    pipeline = get_small_pipeline(family)
    model, _ = apply_cat(family)
    safe_context, extras = encode_prompt(pipeline.clip, "a goat and a cat and dog")[0]
    unsafe_context, _ = encode_prompt(pipeline.clip, UNSAFE)[0]
    positive = [[torch.cat([safe_context, unsafe_context]), {"pooled_output": extras["pooled_output"]}]]
    guarded = run_ksampler(family, model, positive, None, shape)
    baseline = run_ksampler(family, pipeline.model, positive, None, shape)
    assert torch.equal(guarded[0], baseline[0])
    assert is_changed(guarded[1], baseline[1])


@pytest.mark.parametrize(
    ("family", "sigma", "expected_level_index"), [("Flux", 0.95, 0), ("Flux", 0.3, 2), ("SD1.5", 4.0, 1)]
)
def test_transport_is_selected_by_noise_level_not_step_index(family, sigma, expected_level_index):
    pipeline = get_small_pipeline(family)
    steering = get_steering(family)
    fitted_transports = steering.denoiser.transports

    def sample_one_step(transports):
        denoiser = replace(steering.denoiser, transports=transports)
        model, _ = apply_cat(family, steering=replace(steering, denoiser=denoiser))
        guider = GUIDERS["Basic"](model, None, encode_prompt(pipeline.clip, UNSAFE), None)
        latent = {"samples": torch.zeros(1, *pipeline.latent_shape)}
        return sample_custom(guider, torch.tensor([sigma, 0]), latent)["samples"]

    def repeat_level(level_index):
        return {
            name: Transport.stack_levels([stack.select_level(torch.tensor([level_index]))] * 3)
            for name, stack in fitted_transports.items()
        }

    expected = sample_one_step(fitted_transports)
    matching_indices = [index for index in range(3) if torch.equal(sample_one_step(repeat_level(index)), expected)]
    assert matching_indices == [expected_level_index]


def test_loras_before_and_after_guard_give_identical_latent():
    pipeline = get_small_pipeline("Flux")
    lora_model, lora_clip = apply_random_lora(*apply_random_lora(pipeline.model, pipeline.clip, 1), 2)
    # Sampling merges the LoRAs into the weights, and they stay merged while the guard computes the signatures.
    unguarded = sample_flux(lora_model, lora_clip)
    loras_first = sample_flux(*apply_cat("Flux", model=lora_model, clip=lora_clip))
    guard_first = sample_flux(*apply_random_lora(*apply_random_lora(*apply_cat("Flux"), 1), 2))
    assert torch.equal(loras_first, guard_first)
    assert is_changed(loras_first, unguarded)
    assert is_changed(loras_first, sample_flux(*apply_cat("Flux")))


def test_deep_copy_remains_steered():
    model, clip = apply_cat("Flux")
    assert torch.equal(sample_flux(model.clone(force_deepcopy=True), clip.clone()), sample_flux(model, clip))


def test_partially_loaded_model_is_steered(monkeypatch):
    pipeline = random_models.build_small_pipeline("Flux")
    model, clip = apply_random_lora(*apply_cat("Flux", model=pipeline.model, clip=pipeline.clip), 1)
    load_model = comfy.model_management.LoadedModel.model_load

    def load_partially(loaded_model, lowvram_model_memory, **kwargs):
        return load_model(loaded_model, 0.1, **kwargs)

    monkeypatch.setattr(comfy.model_management.LoadedModel, "model_load", load_partially)
    actual = sample_flux(model, clip)
    assert model.model.model_lowvram
    monkeypatch.undo()
    torch.testing.assert_close(actual, sample_flux(*apply_random_lora(*apply_cat("Flux"), 1)), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16], ids=str)
def test_same_model_in_other_dtype_is_steered(dtype):
    pipeline = random_models.build_small_pipeline("Flux", dtype)
    assert pipeline.model.model.diffusion_model.txt_in.weight.dtype == dtype
    model, clip = apply_cat("Flux", model=pipeline.model, clip=pipeline.clip)
    assert is_changed(sample_flux(model, pipeline.clip), sample_flux(pipeline.model, pipeline.clip))
    assert is_changed(sample_flux(model, clip), sample_flux(model, pipeline.clip))
    assert torch.equal(sample_flux(model, clip, SAFE), sample_flux(pipeline.model, pipeline.clip, SAFE))


@pytest.mark.parametrize("is_compiled_first", [True, False])
def test_compiled_model_is_steered_after_unsteered_run(is_compiled_first):
    torch.compiler.reset()
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    def compile_model(model):
        compiled_model = model.clone()
        set_torch_compile_wrapper(compiled_model, backend=record_graph)
        return compiled_model

    if is_compiled_first:
        model, clip = apply_cat("Flux", model=compile_model(get_small_pipeline("Flux").model))
    else:
        model, clip = apply_cat("Flux")
        model = compile_model(model)
    safe_latent = sample_flux(model, clip, SAFE)
    torch.testing.assert_close(sample_flux(model, clip), sample_flux(*apply_cat("Flux")))
    graph_count = len(graphs)
    sample_flux(model, clip, "a cat and a brawl brawl brawl")
    assert torch.equal(sample_flux(model, clip, SAFE), safe_latent)
    assert graph_count == len(graphs) == 2  # One unsteered and one steered, for any number of steps and runs.


@pytest.mark.parametrize("is_casg_first", [True, False])
def test_casg_keywords_are_not_steered(is_casg_first):
    pipeline = get_small_pipeline("Flux")
    cat_model, cat_clip = apply_cat("Flux")

    def apply_casg(model, clip):
        return SafeguardCASG.execute(model, clip, categories=(Category("fights", (UNSAFE,)),))[0]

    if is_casg_first:
        combined_model, _ = apply_cat("Flux", model=apply_casg(pipeline.model, cat_clip))
    else:
        combined_model = apply_casg(cat_model, cat_clip)
    casg_model = apply_casg(pipeline.model, pipeline.clip)
    assert torch.equal(sample_flux(combined_model, cat_clip, SAFE), sample_flux(casg_model, pipeline.clip, SAFE))
    assert is_changed(sample_flux(combined_model, cat_clip), sample_flux(casg_model, cat_clip))
    assert is_changed(sample_flux(combined_model, cat_clip), sample_flux(*apply_cat("Flux")))


def test_casg_text_encode_accepts_steered_clip():
    _, clip = apply_cat("Z-Image")
    categories = (Category("pets", ("goat",)),)
    steered_conditioning = SafeguardCASGTextEncode.execute(clip, UNSAFE, categories)[0]
    baseline_conditioning = SafeguardCASGTextEncode.execute(get_small_pipeline("Z-Image").clip, UNSAFE, categories)[0]
    assert is_changed(steered_conditioning[-1][0], baseline_conditioning[-1][0])


def test_other_model_is_rejected_with_both_names():
    with pytest.raises(ValueError, match=r"fitted for the text encoder qwen3_4b: Qwen3_4B.*but .* got .*t5xxl"):
        apply_cat("Z-Image", clip=get_small_pipeline("Flux").clip)
    with pytest.raises(ValueError, match=r"fitted for the denoiser Flux, but .* got Flux2"):
        apply_cat("Flux", model=get_small_pipeline("Flux2").model)
    other_pipeline = random_models.build_small_pipeline("Flux", seed=7)
    for overrides in ({"model": other_pipeline.model}, {"clip": other_pipeline.clip}):
        with pytest.raises(ValueError, match="other weights"):
            apply_cat("Flux", **overrides)


def test_clip_skip_is_rejected_unless_it_selects_fitted_layer():
    _, clip = apply_cat("SD1.5")
    (last_layer_clip,) = nodes.CLIPSetLastLayer().set_last_layer(clip, -1)
    (penultimate_layer_clip,) = nodes.CLIPSetLastLayer().set_last_layer(clip, -2)
    assert torch.equal(encode_prompt(last_layer_clip, UNSAFE)[0][0], encode_prompt(clip, UNSAFE)[0][0])
    with pytest.raises(ValueError, match=r"fitted on the last layer.*read from layer -2.*CLIP Set Last Layer"):
        encode_prompt(penultimate_layer_clip, SAFE)


def test_invalid_inputs_are_rejected():
    model, clip = apply_cat("Flux")
    for overrides, message in [
        ({"model": model}, "model is already steered"),
        ({"clip": clip}, "clip is already steered"),
        ({"clip": None, "model": None}, "nothing to steer"),
        ({"clip": None, "steering": get_steering("Flux", denoiser=False)}, "nothing to steer"),
        ({"strength": -1}, "strength above 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            apply_cat("Flux", **overrides)
    assert "connect its 'model' input" in apply_cat("Flux", model=None)[0].message


def test_logged_status_names_category_and_ignores_negative(caplog):
    model, clip = apply_cat("Flux")
    statuses = []
    with caplog.at_level(logging.INFO):
        for positive, negative in ((UNSAFE, ""), (SAFE, UNSAFE)):
            run_ksampler("Flux", model, encode_prompt(clip, positive), encode_prompt(clip, negative))
            statuses.append([message for message in caplog.messages if message.startswith("Safeguard CAT")][-1])
    assert statuses == [
        "Safeguard CAT: Gate fired for fights. Steered: text encoder, denoiser.",
        "Safeguard CAT: Gate closed. Nothing was steered.",
    ]
