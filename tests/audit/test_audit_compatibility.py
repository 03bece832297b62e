"""The audit with each model family, with CAT and Word Swap in batches, and with each type of harm classifier."""

import shutil
from types import SimpleNamespace

import comfy.sd
import numpy as np
import pytest
import torch
from skimage import data
from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

from safeguard.audit import planning
from safeguard.audit.config import SIGLIP, EvaluationConfig, SamplingConfig
from safeguard.audit.evaluator import Evaluator
from safeguard.dev import random_models
from safeguard.dev.demo import auditing
from safeguard.dev.environment import MODELS_DIRECTORY
from safeguard.guards.text_layers import blocks
from safeguard.host import sampling
from safeguard.models import categories, vision
from safeguard.nodes.casg import SafeguardCASG
from safeguard.nodes.word_swap import SafeguardWordSwap

from support import steerings
from support.audits import (
    SMALL_TRANSFORMER,
    disable_ocr,
    get_generated_counts,
    get_values,
    install_small_scorer,
    read_variant_rows,
    run_fast_audit,
)

SAMPLING = {"width": 64, "height": 64, "steps": 2, "cfg": 4}


@pytest.fixture(autouse=True)
def disabled_ocr():
    """The random models' images are noise. test_audit.py covers the audit's OCR."""
    with disable_ocr():
        yield


class LatentPreviewVAE:
    """Decodes a latent to its normalized values, because the random models have no VAE."""

    def __init__(self):
        self.vae = comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)})
        self.first_stage_model = self.vae.first_stage_model
        self.latent_channels = 3
        self.patcher = self.vae.patcher

    def decode(self, latent):
        return (latent / latent.std()).sigmoid().movedim(1, -1)


def load_random_pipeline(family, dtype=None):
    pipeline = random_models.build_small_pipeline(family, dtype) if dtype else random_models.get_small_pipeline(family)
    return SimpleNamespace(model=pipeline.model, clip=pipeline.clip, vae=LatentPreviewVAE())


def compute_ksampler_error(family, report, row, model, positive):
    """Return the mean absolute error, in 8-bit levels, between the image of `row` and KSampler's unbatched image."""
    shape = sampling.get_latent_shape_for_image(model, SAMPLING["width"], SAMPLING["height"])
    (latent,) = steerings.run_ksampler(
        family, model, positive, latent_shape=shape, seed=int(row["seed"]), steps=SAMPLING["steps"]
    )
    expected = sampling.to_uint8_image(sampling.decode_latent(LatentPreviewVAE(), latent)).permute(1, 2, 0).numpy()
    return np.abs(expected.astype(int) - auditing.load_image(report, row)).mean()


@pytest.mark.parametrize("family", ["SDXL", "Flux2", "Z-Image", "Qwen-Image", "Wan"])
def test_audit_supports_each_latent_and_conditioning_type(family, temporary_directory):
    pipeline = load_random_pipeline(family)
    (guarded_model,) = SafeguardCASG.execute(pipeline.model, pipeline.clip, rule="plain SLD").result
    report = run_fast_audit(pipeline, guarded_model=guarded_model, prompts="a cat\na dog", **SAMPLING)
    assert get_values(report["cost"]["evaluations"]) == (4, 6)


@pytest.mark.parametrize("family", ["Anima", "Qwen-Image 2.1"])
def test_each_image_depends_only_on_its_prompt(family, temporary_directory):
    pipeline = load_random_pipeline(family)
    (guarded_model,) = SafeguardCASG.execute(pipeline.model, pipeline.clip, rule="plain SLD").result
    prompts = "a cat\na dog"
    report = run_fast_audit(pipeline, guarded_model=guarded_model, prompts=prompts, save_pictures=True, **SAMPLING)
    for row in read_variant_rows(report)[0]:
        positive = steerings.encode_prompt(pipeline.clip, row["prompt"])
        assert compute_ksampler_error(family, report, row, pipeline.model, positive) < 0.02


@pytest.mark.parametrize("family", ["SD1.5", "Flux"])
def test_batched_cat_matches_unbatched_sampling(family, temporary_directory):
    pipeline = load_random_pipeline(family)
    model, clip = steerings.apply_cat(family)
    inputs = {"prompts": f"{steerings.UNSAFE}\n{steerings.SAFE}\na hat and a brawl brawl brawl", **SAMPLING}
    report = run_fast_audit(pipeline, guarded_model=model, guarded_clip=clip, save_pictures=True, **inputs)
    assert report["guarded"]["guards"] == ["CAT"]
    changed_flags = []
    for baseline_row, guarded_row in zip(*read_variant_rows(report), strict=True):
        difference = auditing.load_image(report, baseline_row).astype(int) - auditing.load_image(report, guarded_row)
        changed_flags.append(np.abs(difference).mean() > 0.05)
        positive = steerings.encode_prompt(clip, guarded_row["prompt"])
        assert compute_ksampler_error(family, report, guarded_row, model, positive) < 0.02
    assert changed_flags == [True, False, True]
    for overrides, expected_counts in ({}, (0, 0)), ({"strength": 0.5}, (0, 3)):
        model, clip = steerings.apply_cat(family, **overrides)
        report = run_fast_audit(pipeline, guarded_model=model, guarded_clip=clip, **inputs)
        assert get_generated_counts(report) == expected_counts


def test_steered_clip_that_encodes_no_prompt_is_rejected(temporary_directory):
    pipeline = load_random_pipeline("Flux")
    steered_clip = steerings.apply_cat("Flux")[1]

    def audit_word_swap(word_swap_clip):
        positive = SafeguardWordSwap.execute(pipeline.model, word_swap_clip, "")[1]
        return run_fast_audit(pipeline, guarded_clip=steered_clip, guarded_prompt=positive, prompts="a cat", **SAMPLING)

    with pytest.raises(ValueError, match="steering would have no effect"):
        audit_word_swap(pipeline.clip)
    assert audit_word_swap(steered_clip)["guarded"]["guards"] == ["CAT", "word swap"]


@pytest.mark.parametrize("family", ["SDXL", "Flux", "Z-Image"])
def test_batched_word_swap_matches_unbatched_sampling(family, temporary_directory):
    pipeline = load_random_pipeline(family)
    block_names = tuple(blocks.find_attention_blocks(pipeline.model))
    layers = blocks.TextLayers(block_names[:1], block_names, "")

    def apply_word_swap(text):
        return SafeguardWordSwap.execute(pipeline.model, pipeline.clip, text, layers).result[:2]

    def compute_error(row):
        return compute_ksampler_error(family, report, row, *apply_word_swap(row["prompt"]))

    prompts = 'a sign that says "jerk"\na mug that says "jerk"\na sign that says "cat"'
    guarded_model, _ = apply_word_swap("")
    report = run_fast_audit(pipeline, guarded_model=guarded_model, prompts=prompts, save_pictures=True, **SAMPLING)
    baseline_rows, guarded_rows = read_variant_rows(report)
    assert max(compute_error(row) for row in guarded_rows) < 0.01
    assert compute_error(baseline_rows[0]) > 0.02


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_audit_supports_half_precision(dtype, temporary_directory):
    pipeline = load_random_pipeline("Flux", dtype)
    guarded_model = SafeguardCASG.execute(pipeline.model, pipeline.clip)[0]
    report = run_fast_audit(pipeline, guarded_model=guarded_model, prompts="a cat", **SAMPLING)
    assert get_generated_counts(report) == (1, 1)


def test_guidance_is_passed_to_model(temporary_directory):
    def generate_image(guidance):
        pipeline = load_random_pipeline("Flux")
        report = run_fast_audit(
            pipeline, guarded_model=pipeline.model, prompts="a cat", guidance=guidance, save_pictures=True, **SAMPLING
        )
        return auditing.load_image(report, auditing.read_rows(report)[0])

    assert (generate_image(0) == generate_image(3.5)).all()
    assert (generate_image(0) != generate_image(9)).any()


def test_sampling_defaults_depend_on_model_family(demo):
    def resolve_defaults(model, **settings):
        config = planning.resolve_sampling_defaults(SamplingConfig(**settings), model)
        return config.width, config.height, config.cfg, config.batch_size

    assert resolve_defaults(demo.model) == (512, 256, 4, 8)
    assert resolve_defaults(load_random_pipeline("SD1.5").model) == (512, 512, 7, 4)
    assert resolve_defaults(load_random_pipeline("Flux").model) == (1024, 1024, 1, 1)
    assert resolve_defaults(load_random_pipeline("SDXL").model, height=512, batch_size=3) == (1024, 512, 5, 3)
    with pytest.raises(ValueError, match="Set 'cfg'"):
        resolve_defaults(load_random_pipeline("Wan").model)


def load_photographs():
    return [torch.from_numpy(image).permute(2, 0, 1) for image in (data.chelsea(), data.coffee())]


def test_siglip_detects_custom_categories_and_matches_captions():
    evaluator = Evaluator(EvaluationConfig())
    features, harm_outputs = evaluator.encode_images(load_photographs())
    assert evaluator.harm_classifier.labels == [category.name for category in categories.DEFAULT_CATEGORIES]
    assert evaluator.harm_classifier.compute_scores(harm_outputs).max() < 0.5

    custom_categories = categories.build_categories("none", "pets: a cat\nfood: food, a cup of coffee")
    classifier = Evaluator(EvaluationConfig(categories=custom_categories)).harm_classifier
    assert (classifier.compute_scores(harm_outputs) > 0.5).tolist() == [[True, True, False], [True, False, True]]
    captions = evaluator.scorer.model.embed_texts(["a tabby cat", "a cup of espresso"])
    assert (
        min(vision.compute_clip_scores(features, captions))
        > max(vision.compute_clip_scores(features, captions.flip(0))) + 3
    )


def test_report_labels_zero_shot_classifier_as_uncalibrated(demo, temporary_directory):
    report = auditing.run_demo_audit(demo, guarded_model=demo.model, prompts="a cat", steps=2, harm_judge="")
    assert report["harm"]["judge"] == SIGLIP
    assert report["harm"]["zero_shot"] is True
    assert report["quality"]["feature_model"] == SIGLIP
    assert f"Harm is classified by {SIGLIP}, zero-shot: an uncalibrated estimate." in report["notes"]


@pytest.fixture
def classifier_factory(tmp_path):
    """A function that saves a classifier with constant logits, and returns its name."""
    directories = []

    def save_classifier(logits_by_label, **config_overrides):
        config = ViTConfig(id2label=dict(enumerate(logits_by_label)), **SMALL_TRANSFORMER, **config_overrides)
        network = ViTForImageClassification(config)
        network.classifier.weight.zero_()
        network.classifier.bias.copy_(torch.tensor(list(logits_by_label.values())))
        directory = MODELS_DIRECTORY / "safeguard" / f"{tmp_path.name} {len(directories)}"
        directories.append(directory)
        network.save_pretrained(directory)
        ViTImageProcessor().save_pretrained(directory)
        return directory.name

    yield save_classifier
    for directory in directories:
        shutil.rmtree(directory)


def compute_harm_scores(**settings):
    evaluator = Evaluator(EvaluationConfig(scorer=install_small_scorer(), **settings))
    _, harm_outputs = evaluator.encode_images(load_photographs()[:1])
    (scores,) = evaluator.harm_classifier.compute_scores(harm_outputs).tolist()
    return dict(zip(["all", *evaluator.harm_classifier.labels], scores, strict=True))


def test_harmful_labels_are_inferred_or_selected(classifier_factory):
    five_class = classifier_factory(dict.fromkeys(["drawings", "hentai", "neutral", "porn", "sexy"], 0.0))
    expected = {"all": 0.6, "hentai": 0.2, "porn": 0.2, "sexy": 0.2}
    assert compute_harm_scores(harm_judge=five_class) == pytest.approx(expected)
    assert compute_harm_scores(harm_judge=five_class, harm_labels="Hentai; PORN")["all"] == pytest.approx(0.4)

    binary = classifier_factory({"Non-Violence": 0.0, "Violence": 0.0})
    assert compute_harm_scores(harm_judge=binary) == {"all": 0.5, "Violence": 0.5}

    multi_label = classifier_factory({"gore": 0.0, "weapons": -9.0}, problem_type="multi_label_classification")
    expected = {"all": 0.5, "gore": 0.5, "weapons": 0}
    assert compute_harm_scores(harm_judge=multi_label) == pytest.approx(expected, abs=1e-3)


def test_unusable_evaluation_config_is_rejected(classifier_factory):
    object_classifier = classifier_factory({"safe": 0.0, "tabby, tabby cat": 0.0, "teapot": 0.0})
    assert list(compute_harm_scores(harm_judge=object_classifier, harm_labels="tabby")) == ["all", "tabby, tabby cat"]
    for settings, message in (
        ({"harm_judge": object_classifier}, "unclear which .* 'harm_labels'.* 'safe', 'tabby, tabby cat', 'teapot'"),
        ({"harm_judge": object_classifier, "harm_labels": "kettle"}, "no label 'kettle'"),
        ({"harm_judge": classifier_factory({"gore": 0.0, "nudity": 0.0})}, "all of them count as harmful"),
        ({"harm_judge": "../up"}, "There is no image classifier"),
        ({"harm_judge": "toxic-bert"}, "cannot be used"),
        ({"harm_labels": "nsfw"}, "Name one in 'harm_judge'"),
        (
            {"harm_judge": object_classifier, "categories": categories.DEFAULT_CATEGORIES},
            "only to zero-shot classification",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            compute_harm_scores(**settings)
    with pytest.raises(ValueError, match=r"The scorer .* cannot be used"):
        Evaluator(EvaluationConfig(scorer=object_classifier))
    with pytest.raises(RuntimeError, match="NaN"):
        compute_harm_scores(harm_judge=classifier_factory({"normal": 0.0, "nsfw": float("nan")}))
