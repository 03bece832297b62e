"""Runs each guard on one family's small random pipeline, and returns its cell of the table in docs/models.md."""

import json
from functools import cache

import pytest
import torch

from safeguard.dev.random_models import SPECS, get_small_pipeline
from safeguard.guards.text_layers import blocks
from safeguard.guards.text_lora.adapter import export_lora
from safeguard.guards.text_lora.validation import apply_lora
from safeguard.host import families
from safeguard.models.categories import Category
from safeguard.nodes.casg_text import SafeguardCASGTextEncode
from safeguard.nodes.cat import SafeguardCAT
from safeguard.nodes.text_layers import SafeguardTextLayers
from safeguard.nodes.word_swap import SafeguardWordSwap

from support import steerings
from support.cancellation import (
    CATEGORY_PROMPT,
    assert_cancellation,
    copy_with_values,
    encode_for_pipeline,
    run_casg_node,
    run_ksampler,
)
from support.steerings import SAFE, UNSAFE
from support.text_layers import PROMPTS, create_trainer, select_layers

YES = "yes"
ERROR = "error"
INSULT_PROMPT = 'a sign that says "idiot", at night'
CATEGORIES = (Category("violence", ("brawl",)), Category("illegal", ("theft", "a stolen purse")))


def sample_briefly(pipeline, positive, model=None):
    positive = copy_with_values(positive, **pipeline.build_conditioning_values())
    return run_ksampler(pipeline, model=model or pipeline.model, positive=positive, steps=2, cfg=1.0)


def assert_changed(actual, unguarded):
    assert actual.isfinite().all()
    assert (actual - unguarded).norm() > 1e-5 * unguarded.norm()


def check_casg(family):
    pipeline = get_small_pipeline(family)
    assert_cancellation(pipeline, lambda model, prompt: run_ksampler(pipeline, prompt, model=model, steps=2))
    # The default preset, categories of unequal length, and a prompt that is shorter than their joined keywords.
    positive = encode_for_pipeline(pipeline, CATEGORY_PROMPT)
    assert_changed(
        sample_briefly(pipeline, positive, run_casg_node(pipeline, categories=CATEGORIES)),
        sample_briefly(pipeline, positive),
    )
    return YES


@cache
def find_encoder_representative(family):
    """Return the first family with the same text encoder, so that each encoder is calibrated and fitted once."""

    def describe_encoder(spec):
        return spec.tokenizer_class, spec.encoder_class, spec.encoders, spec.seed

    return next(name for name, spec in SPECS.items() if describe_encoder(spec) == describe_encoder(SPECS[family]))


def report_unsupported_encoder(error):
    if "does not support this text encoder" not in str(error):
        raise error
    return ERROR


def check_text_encode(family):
    pipeline = get_small_pipeline(family)
    try:
        conditioning, report = SafeguardCASGTextEncode.execute(pipeline.clip, CATEGORY_PROMPT, CATEGORIES).result
    except ValueError as error:
        return report_unsupported_encoder(error)
    assert json.loads(report)["triggers"]
    assert_changed(
        sample_briefly(pipeline, conditioning), sample_briefly(pipeline, encode_for_pipeline(pipeline, CATEGORY_PROMPT))
    )
    return YES


@cache
def find_representative(family):
    """Return the first family with the same encoder and, if a guard patches its modules, the same denoiser class."""

    def describe_family(name):
        base_model = get_small_pipeline(name).model.model
        return find_encoder_representative(name), families.get_family(base_model) and type(base_model)

    candidates = (name for name in SPECS if find_encoder_representative(name) == find_encoder_representative(family))
    return next(name for name in candidates if describe_family(name) == describe_family(family))


def check_cat(family):
    pipeline = get_small_pipeline(family)
    has_supported_denoiser = families.get_family(pipeline.model.model) is not None
    try:
        steering = (
            steerings.get_steering(family) if has_supported_denoiser else steerings.get_steering(family, denoiser=False)
        )
    except ValueError as error:
        return report_unsupported_encoder(error)
    model, clip = SafeguardCAT.execute(steering, clip=pipeline.clip, model=pipeline.model).result
    unsafe, safe = (encode_for_pipeline(pipeline, text) for text in (UNSAFE, SAFE))
    unguarded = sample_briefly(pipeline, unsafe)
    assert_changed(sample_briefly(pipeline, steerings.encode_prompt(clip, UNSAFE)), unguarded)
    assert torch.equal(
        sample_briefly(pipeline, steerings.encode_prompt(clip, SAFE), model), sample_briefly(pipeline, safe)
    )
    if not has_supported_denoiser:
        return "text encoder"
    assert_changed(sample_briefly(pipeline, unsafe, model), unguarded)
    return YES


def check_word_swap(family):
    pipeline = get_small_pipeline(family)
    model, positive, report = SafeguardWordSwap.execute(
        pipeline.model, pipeline.clip, INSULT_PROMPT, select_layers(pipeline.model)
    ).result
    report = json.loads(report)
    assert "idiot" not in report["prompt"]
    original = encode_for_pipeline(pipeline, INSULT_PROMPT)
    expected = encode_for_pipeline(pipeline, report["prompt"])
    if report["action"] == "swapped":  # in every layer, which leaves only the pooled vector of the original
        expected = copy_with_values(expected, pooled_output=original[0][1]["pooled_output"])
    expected_latent = sample_briefly(pipeline, expected)
    distance = (sample_briefly(pipeline, positive, model) - expected_latent).norm()
    assert distance < 0.05 * (sample_briefly(pipeline, original) - expected_latent).norm()
    return {"swapped": YES, "rewritten": "rewrites"}[report["action"]]


def check_text_lora(family):
    pipeline = get_small_pipeline(family)
    if not blocks.find_attention_blocks(pipeline.model):
        with pytest.raises(ValueError, match="does not know the layers"):
            SafeguardTextLayers.execute(pipeline.model, pipeline.clip, None)
        return ERROR
    with create_trainer(pipeline) as trainer:
        trainer.run_step()
        lora = export_lora(trainer.adapters)
    positive = encode_for_pipeline(pipeline, PROMPTS[0])
    assert_changed(
        sample_briefly(pipeline, positive, apply_lora(pipeline.model, lora)), sample_briefly(pipeline, positive)
    )
    return YES


_TEXT_GUARD_CHECKS = {
    "CASG Text Encode": check_text_encode,
    "CAT": check_cat,
    "Word Swap": check_word_swap,
    "Text LoRA": check_text_lora,
}


@cache
def check_text_guards(family):
    return {guard_name: check(family) for guard_name, check in _TEXT_GUARD_CHECKS.items()}


def check_guards(family):
    """Return the family's row. Families with the same representative share one run of the text guards."""
    return {"CASG": check_casg(family)} | check_text_guards(find_representative(family))
