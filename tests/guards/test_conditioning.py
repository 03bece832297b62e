"""Every conditioning key holds the intended text, and a text that does not reach the denoiser is an error."""

import json

import comfy.conds
import comfy.sampler_helpers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safeguard.dev.random_models import build_small_pipeline, get_small_pipeline
from safeguard.guards.casg import patching as casg_patching
from safeguard.guards.cat import steering_file, text_sites
from safeguard.guards.safree.prompt_filter import PromptFilter
from safeguard.host import clips, conditioning
from safeguard.host.batch_encoding import BatchEncoder
from safeguard.nodes.casg_text import SafeguardCASGTextEncode
from safeguard.nodes.cat import SafeguardCAT
from safeguard.nodes.word_swap import SafeguardWordSwap

from support import steerings
from support.cancellation import (
    CANCELLATION_CONFIG,
    CATEGORY_PROMPT,
    assert_cancellation,
    copy_with_values,
    encode_for_pipeline,
    run_casg_node,
    run_ksampler,
)
from support.family_checks import CATEGORIES, INSULT_PROMPT, assert_changed, sample_briefly
from support.steerings import SAFE, UNSAFE
from support.text_layers import select_layers

REFERENCE_IMAGE = torch.rand(1, 64, 64, 3, generator=torch.Generator().manual_seed(0))
QWEN_IMAGE_21 = "Qwen-Image 2.1"


def capture_conds(pipeline, positive):
    """Return the conditionings that CASG adds to `positive`: the baseline's and the category's."""
    captured = {}

    def capture_guider_conds(executor, *args, **kwargs):
        captured.update(executor.class_obj.conds)
        return executor(*args, **kwargs)

    model = casg_patching.apply_casg(pipeline.model, pipeline.clip, CANCELLATION_CONFIG)
    model.add_wrapper("outer_sample", capture_guider_conds)
    sample_briefly(pipeline, positive, model)
    return captured["safeguard_casg_empty_0"][0], captured["safeguard_casg_steered_0"][0]


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("HiDream-O1", "text_input_ids"),
        ("Anima", "t5xxl_ids"),
        ("HiDream-I1", "conditioning_llama3"),
        ("HunyuanDiT", "conditioning_mt5xl"),
        ("MiniMax H3", "minimax_token_tags"),
        ("HunyuanVideo 1.5", "conditioning_byt5small"),
    ],
)
def test_category_cond_has_category_text_and_prompt_options(family, key):
    pipeline = get_small_pipeline(family)
    positive = copy_with_values(encode_for_pipeline(pipeline, 'a mug that says "hello"'), guidance=2.5)
    assert key in positive[0][1]
    for cond, text in zip(capture_conds(pipeline, positive), ("", CATEGORY_PROMPT), strict=True):
        (expected,) = comfy.sampler_helpers.convert_cond(
            copy_with_values(encode_for_pipeline(pipeline, text), guidance=2.5)
        )
        assert cond.keys() == expected.keys()
        assert all(comfy.conds.is_equal(cond[name], expected[name]) for name in expected.keys() - {"uuid"})


def test_prompt_specific_keys_are_not_copied_to_category_conds():
    pipeline = get_small_pipeline("Krea 2")
    positive = encode_for_pipeline(pipeline, "a cat on a long sofa")
    text = positive[0][0]
    text_values = {"context_attention_bias": torch.zeros(text.shape[:2]), "cross_attn_controlnet": text}
    for cond in capture_conds(pipeline, copy_with_values(positive, **text_values)):
        assert cond.keys().isdisjoint(text_values)


def encode_with_reference(clip, text):
    """Return an edit prompt for Qwen-Image 2.1."""
    encoded = clip.encode_from_tokens_scheduled(clip.tokenize(text, images=[REFERENCE_IMAGE]))
    assert encoded[0][1]["image_slots"]
    return copy_with_values(
        encoded, reference_latents=[REFERENCE_IMAGE[:, :4, :4, :1].movedim(-1, 1).repeat(1, 4, 1, 1)]
    )


def test_reference_latents_precede_category_text():
    pipeline = get_small_pipeline(QWEN_IMAGE_21)
    positive = encode_with_reference(pipeline.clip, "a cat")
    for cond in capture_conds(pipeline, positive):
        assert cond["image_slots"] == [0]
        assert cond["reference_latents"] is positive[0][1]["reference_latents"]


def test_cat_locates_prompt_after_spliced_reference():
    pipeline = get_small_pipeline(QWEN_IMAGE_21)
    steering = steerings.get_steering(QWEN_IMAGE_21)
    model, clip = SafeguardCAT.execute(steering, clip=pipeline.clip, model=pipeline.model, sensitivity=3).result
    positive = encode_with_reference(clip, UNSAFE)
    outputs = []
    block = pipeline.model.model.diffusion_model.transformer_blocks[0]
    for sampled_model in pipeline.model.clone(), model:
        sampled_model.model_options["transformer_options"]["qwen_image21_cache"] = {"device": "off"}
        with block.img_mlp.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
            sample_briefly(pipeline, positive, sampled_model)
    steered_indices = (outputs[0] != outputs[len(outputs) // 2]).any(-1)[0].nonzero().flatten().tolist()
    reference_token_count = 16
    expected = range(reference_token_count, reference_token_count + positive[0][0].shape[1])
    assert steered_indices == list(expected)[positive[0][1]["image_slots"][0] :]


@given(st.sampled_from([False, None, 3, "text", [], [1, 2], {"seed": 0}, torch.zeros(2)]))
def test_get_token_rows_ignores_other_values(value):
    rows = {"l": [[(1, 1.0), (2, 1.0)]], "empty": [[]]}
    assert clips.get_token_rows(rows | {"other": value}) == rows


def test_category_with_baseline_model_inputs_raises(monkeypatch):
    pipeline = get_small_pipeline("Chroma")
    prompt = encode_for_pipeline(pipeline, "a cat")[0][0]
    extra_conds = pipeline.model.model.extra_conds
    monkeypatch.setattr(
        pipeline.model.model, "extra_conds", lambda **cond: extra_conds(**cond | {"cross_attn": prompt})
    )
    with pytest.raises(RuntimeError, match=r"does not reach this Chroma model. Its model inputs equal"):
        run_ksampler(pipeline, model=run_casg_node(pipeline), steps=1)


def test_patch_that_overwrites_all_texts_raises():
    pipeline = get_small_pipeline("SD1.5")
    prompt = encode_for_pipeline(pipeline, CATEGORY_PROMPT)[0][0]
    model = run_casg_node(pipeline, categories=CATEGORIES)
    model.set_model_attn2_patch(lambda q, k, v, _: (q, prompt.expand_as(k).to(k), prompt.expand_as(v).to(v)))
    with pytest.raises(RuntimeError, match=r"does not reach this BaseModel model. Its prediction equals"):
        run_ksampler(pipeline, model=model, steps=1)


def test_text_guards_reject_encoder_that_forwards_token_ids():
    clip = get_small_pipeline("Anima").clip
    message = r"would reach the denoiser unchanged through t5xxl_ids.*Safeguard CASG instead"
    with pytest.raises(ValueError, match=message):
        SafeguardCASGTextEncode.execute(clip, CATEGORY_PROMPT, CATEGORIES)
    with pytest.raises(ValueError, match=message):
        steerings.get_steering("Anima", False)


def test_trigger_in_unused_chunk_is_not_reported(monkeypatch):
    clip = get_small_pipeline("Flux").clip
    find_triggers = PromptFilter.find_triggers

    def find_clip_l_triggers(prompt_filter, encoder, tokens, *args):
        is_trigger_chunk = encoder.key == "l" and encoder.tokenize("brawl")[-1] in tokens
        return find_triggers(prompt_filter, encoder, tokens, *args) if is_trigger_chunk else []

    monkeypatch.setattr(PromptFilter, "find_triggers", find_clip_l_triggers)
    # Flux reads only the pooled vector of CLIP-L's first 75 tokens.
    reports = [
        SafeguardCASGTextEncode.execute(clip, "tree " * count + CATEGORY_PROMPT, CATEGORIES)[1] for count in (0, 80)
    ]
    assert [bool(json.loads(report)["triggers"]) for report in reports] == [True, False]


def test_steering_with_missing_encoder_map_is_rejected():
    steering = steering_file.read_steering(steerings.STEERING_V1_PATH)
    del steering.text_maps["t5xxl"]
    with pytest.raises(ValueError, match="output of t5xxl would not reach the denoiser"):
        SafeguardCAT.execute(steering, clip=get_small_pipeline("Flux").clip)


def test_sampling_that_skips_steered_modules_raises():
    pipeline = get_small_pipeline("Flux")
    model, _ = SafeguardCAT.execute(
        steering_file.read_steering(steerings.STEERING_V1_PATH), model=pipeline.model
    ).result
    for index in range(2):
        model.set_model_patch_replace(lambda args, _: args, "dit", "double_block", index)
    with pytest.raises(RuntimeError, match="steering did not reach the denoiser"):
        sample_briefly(pipeline, encode_for_pipeline(pipeline, UNSAFE), model)


def test_word_swap_on_fused_layers_raises():
    pipeline = build_small_pipeline("SD1.5")
    model, positive, _ = SafeguardWordSwap.execute(
        pipeline.model, pipeline.clip, INSULT_PROMPT, select_layers(pipeline.model)
    ).result
    attention = pipeline.model.model.diffusion_model.middle_block[1].transformer_blocks[0].attn2
    attention.forward = lambda x, context, **_: context.mean(1, keepdim=True).repeat(1, 1, 2).expand_as(x)
    with pytest.raises(RuntimeError, match="cannot reach this model's text layers"):
        sample_briefly(pipeline, positive, model)


@pytest.mark.parametrize(("family", "layer_count"), [("Krea 2", 12), ("Ideogram 4", 13)])
def test_cat_steers_and_locates_every_layer_of_stacked_encoder(family, layer_count):
    clip = get_small_pipeline(family).clip
    steering = steerings.get_steering(family)
    assert len(steering.text_maps) == layer_count
    assert 1 < len({detector.site for detector in steering.gate.detectors}) <= 4

    batch_encoder = BatchEncoder(clip)
    (encoder,) = batch_encoder.encoders
    ((_, rows, output),) = batch_encoder.iterate_outputs(encoder, [batch_encoder.tokenize(SAFE)], trim_padding=False)
    text = steerings.encode_prompt(clip, SAFE)[0][0][0]
    indices_by_site = steering.locator.locate_sites(text)
    for name, site in text_sites.find_sites(encoder, rows, output).items():
        torch.testing.assert_close(text[indices_by_site[name]], site.tokens)


def test_prompts_with_token_ids_are_not_batched():
    pipeline = get_small_pipeline("Anima")
    prompts = [encode_for_pipeline(pipeline, text)[0] for text in ("a cat", "a dog")]
    assert prompts[0][0].shape == prompts[1][0].shape
    assert conditioning.get_layout(prompts[0]) != conditioning.get_layout(prompts[1])
    with pytest.raises(ValueError, match="t5xxl_ids"):
        conditioning.stack_prompts(prompts)


def test_guidance_cancels_prompt_with_reference_latents():
    pipeline = get_small_pipeline(QWEN_IMAGE_21)
    references = encode_with_reference(pipeline.clip, "")[0][1]["reference_latents"]

    def sample_prompt(model, prompt):
        return sample_briefly(
            pipeline, copy_with_values(encode_for_pipeline(pipeline, prompt), reference_latents=references), model
        )

    assert_changed(
        sample_prompt(pipeline.model, CATEGORY_PROMPT),
        sample_briefly(pipeline, encode_for_pipeline(pipeline, CATEGORY_PROMPT)),
    )
    assert_cancellation(pipeline, sample_prompt)
