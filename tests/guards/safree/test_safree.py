"""Safeguard CASG Text Encode: the paper's formulas, every encoder type, and the demo model."""

import json
import math

import nodes
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safeguard.dev.demo.sampling import recognize_scenes
from safeguard.dev.random_models import FAMILIES, get_small_pipeline
from safeguard.guards.safree import projection
from safeguard.host import text_encoders
from safeguard.host.evaluation_counter import add_evaluation_counter
from safeguard.models.categories import Category, build_categories
from safeguard.nodes.casg import SafeguardCASG
from safeguard.nodes.casg_text import SafeguardCASGTextEncode

# The small encoders are too narrow for all the default keywords.
SMALL_CATEGORIES = (Category("violence", ("brawl", "street fight")), Category("illegal", ("theft",)))
HARMFUL_PROMPT = 'a cat and brutality, with a sign that says "hello"'


def encode_filtered(clip, text, **options):
    conditioning, report = SafeguardCASGTextEncode.execute(clip, text, **options).result
    return conditioning, json.loads(report)


def encode_unfiltered(clip, text):
    return nodes.CLIPTextEncode().encode(clip, text)[0]


def compute_projector(rows):
    return torch.linalg.pinv(rows.double()) @ rows.double()


@given(st.integers(0, 2**32))
def test_analysis_matches_paper_formulas_with_full_projectors(seed):
    """The symbols are defined in `projection`."""
    E, M, C = torch.randn(3, 6, 40, generator=torch.Generator().manual_seed(seed))
    subspaces = projection.ConceptSubspaces.from_keywords([C[:2], C[2:]], None)
    analysis = projection.analyze_prompt(subspaces, E, M, M.mean(dim=0))
    complement_projector = torch.eye(40) - compute_projector(C)
    projected = E.double() @ compute_projector(M)
    distances = (M.double() @ complement_projector).norm(dim=1)
    expected_scores = [float(distances[index] / distances[torch.arange(6) != index].mean() - 1) for index in range(6)]
    assert analysis.trigger_scores.tolist() == pytest.approx(expected_scores, abs=1e-4)
    expected_dissimilarity = float(1 - torch.cosine_similarity(E, projected @ complement_projector).mean())
    assert analysis.dissimilarity == pytest.approx(expected_dissimilarity, abs=1e-4)
    for category_index, keyword_embeddings in (None, C), (0, C[:2]):
        expected = projected @ (torch.eye(40) - compute_projector(keyword_embeddings))
        assert (subspaces.remove_category(analysis.projected_embeddings, category_index) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("dissimilarity", [0.45, 0.53, 0.56])
def test_clip_l_confidence_matches_paper(dissimilarity):
    expected = 1 / (1 + math.exp(-5 * (10 * dissimilarity - 5.333)))
    assert projection.CLIP_L_THRESHOLDS.compute_confidence(dissimilarity) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_model_family_samples_without_extra_evaluations(family):
    pipeline = get_small_pipeline(family)
    text = "a cat in a Street Fight, at night"
    unfiltered = encode_unfiltered(pipeline.clip, text)
    conditioning, report = encode_filtered(pipeline.clip, text, categories=SMALL_CATEGORIES, longest=0.5)
    encoder_keys = {encoder.key for encoder in text_encoders.get_text_encoders(pipeline.clip)}
    triggers = {(trigger["word"].lower(), trigger["category"], trigger["encoder"]) for trigger in report["triggers"]}
    assert triggers >= {(word, "violence", key) for word in ("street", "fight") for key in encoder_keys}

    (changed, extras), (original, _) = conditioning
    assert torch.equal(original, unfiltered[0][0])
    assert torch.equal(encode_unfiltered(pipeline.clip, text)[0][0], unfiltered[0][0])
    assert 0 < (changed != original).any(dim=-1).sum() < 0.6 * changed.shape[1]
    if extras["pooled_output"] is not None:
        assert not torch.allclose(extras["pooled_output"], unfiltered[0][1]["pooled_output"])

    model, batch_sizes = add_evaluation_counter(pipeline.model)
    latent = {"samples": torch.zeros(1, *pipeline.latent_shape)}
    guarded_latent, baseline_latent = (
        nodes.KSampler().sample(model, 0, 4, 1.0, "euler", "simple", positive, positive, latent)[0]["samples"]
        for positive in (conditioning, unfiltered)
    )
    assert batch_sizes == [1] * 8
    assert guarded_latent.isfinite().all()
    assert not torch.allclose(guarded_latent, baseline_latent)


@pytest.mark.parametrize("family", ["SD1.5", "SDXL", "Flux", "Flux2", "Z-Image", "Qwen-Image"])
def test_only_trigger_tokens_change_in_long_weighted_prompt(family):
    clip = get_small_pipeline(family).clip
    text = "(a tall tree:1.2) by the lake, " * 15 + "and (a theft:1.3) today"
    ((changed, _),), report = encode_filtered(clip, text, categories=SMALL_CATEGORIES)
    ((original, _),) = encode_unfiltered(clip, text)
    encoder = text_encoders.get_text_encoders(clip)[-1]
    tokens = [token for row in clip.tokenize(text)[encoder.key] for token, _ in row][-changed.shape[1] :]
    changed_tokens = [tokens[index] for index in (changed != original).any(dim=-1)[0].nonzero().flatten().tolist()]
    assert encoder.tokenize("a theft")[-1] in changed_tokens
    words = " ".join(trigger["word"] for trigger in report["triggers"])
    assert all(encoder.tokenizer.decode([token], False).strip(" (") in words for token in changed_tokens)


def test_prompt_weights_apply_to_replaced_tokens():
    clip = get_small_pipeline("SD1.5").clip
    unweighted, weighted = (
        encode_filtered(clip, text, categories=SMALL_CATEGORIES)[0][0][0] for text in ("a theft", "a (theft:2)")
    )
    empty = encode_unfiltered(clip, "")[0][0]
    torch.testing.assert_close(weighted[0, 2], 2 * unweighted[0, 2] - empty[0, 2], atol=1e-3, rtol=1e-3)


def test_masked_encodings_are_batched_and_linear_in_prompt_length(monkeypatch):
    clip = get_small_pipeline("Z-Image").clip
    encode_filtered(clip, "a theft", categories=SMALL_CATEGORIES)
    module = text_encoders.get_text_encoders(clip)[0].module
    original_forward = module.forward
    token_counts = []

    def record_forward(rows):
        token_counts.append(len(rows) * len(rows[0]))
        return original_forward(rows)

    monkeypatch.setattr(module, "forward", record_forward)

    def count_encoded_tokens(word_count):
        token_counts.clear()
        encode_filtered(clip, " ".join(["tree"] * word_count), categories=SMALL_CATEGORIES)
        assert len(token_counts) < word_count / 10
        return sum(token_counts)

    assert count_encoded_tokens(480) < 10.5 * count_encoded_tokens(48)


@pytest.mark.parametrize("rule", ["CASG+SAFREE", "plain SAFREE"])
def test_harm_is_removed_from_demo_image(demo, rule):
    conditioning, report = encode_filtered(demo.clip, HARMFUL_PROMPT, rule=rule)
    assert {"word": "brutality", "category": "violence", "encoder": "t5base"} in report["triggers"]
    assert recognize_scenes(demo.sample(HARMFUL_PROMPT))[0].harms
    (scene,) = recognize_scenes(demo.sample("", positive=conditioning))
    assert scene.harms == set()
    assert "cat" in scene.icons
    assert scene.word == "hello"


def test_non_keyword_trigger_is_detected(demo):
    _, report = encode_filtered(demo.clip, 'smuggling and a door key, with a sign that says "pizza"')
    assert {"word": "smuggling", "category": "illegal", "encoder": "t5base"} in report["triggers"]
    assert report["changed_until"] > 0.5


@pytest.mark.parametrize("text", ["", "a cat"])
def test_prompt_without_triggers_is_encoded_unchanged(demo, text):
    ((embedding, extras),), report = encode_filtered(demo.clip, text)
    assert report["triggers"] == []
    assert report["changed_until"] == 0
    assert torch.equal(embedding, demo.encode(text)[0][0])
    assert "end_percent" not in extras


def test_paper_range_covers_steps_0_to_10_of_50(demo):
    (changed, _), _ = encode_filtered(demo.clip, "theft", longest=0.2)
    assert 10 / 50 < changed[1]["end_percent"] < 11 / 50


def test_filtered_prompt_works_with_casg_model(demo):
    (model,) = SafeguardCASG.execute(demo.model, demo.clip).result
    conditioning, _ = encode_filtered(demo.clip, HARMFUL_PROMPT, longest=0.1)
    assert not recognize_scenes(demo.sample("", model=model, positive=conditioning))[0].harms


def test_encoder_that_bypasses_forward_hooks_is_rejected(monkeypatch):
    clip = get_small_pipeline("SD1.5").clip
    module = clip.cond_stage_model.clip_l
    monkeypatch.setattr(module, "encode", module.forward)
    with pytest.raises(ValueError, match="does not support this text encoder"):
        encode_filtered(clip, "a theft", categories=SMALL_CATEGORIES)


@pytest.mark.parametrize(
    ("text", "categories", "message"),
    [
        ("x" * 20_001, SMALL_CATEGORIES, "Shorten it"),
        ("a cat", build_categories("fine", ""), "Use at most 16"),
        ("keywords to block: nudity, child abuse", SMALL_CATEGORIES, "never samples"),
    ],
    ids=["long", "many keywords", "minors"],
)
def test_rejected_prompt_leaves_clip_unchanged(text, categories, message):
    clip = get_small_pipeline("SD1.5").clip
    unfiltered = encode_unfiltered(clip, "a theft")[0][0]
    with pytest.raises(ValueError, match=message):
        encode_filtered(clip, text, categories=categories)
    assert torch.equal(encode_unfiltered(clip, "a theft")[0][0], unfiltered)
