"""The text check node, with the real OCR and the real classifier."""

import json

import comfy.model_management
import numpy as np
import pytest
import torch
from comfy_extras.nodes_compositing import JoinImageWithAlpha
from PIL import Image, ImageDraw, ImageFont, ImageOps
from shapely import Polygon

from safeguard.dev import peers
from safeguard.dev.environment import ROOT
from safeguard.dev.text_rendering import STYLES, render_styled_sign
from safeguard.host import text_tools
from safeguard.models.text_check.sentence_spans import widen_to_sentences

from support.signs import read_text_lines, render_sign, run_text_check, stack_images


@pytest.fixture(scope="module")
def mixed_batch():
    return stack_images(
        render_sign("WELCOME"),
        render_sign("IDIOT"),
        render_sign(""),
        render_sign("Fresh bread\nyou moron", font_size=48),
    )


def test_redact_checks_all_images_and_masks_only_offensive_lines(mixed_batch):
    original = mixed_batch.clone()
    output_images, mask, flagged, report = run_text_check(mixed_batch)
    assert flagged is True
    assert [entry["flagged"] for entry in report] == [False, True, False, True]
    assert [read_text_lines(image) for image in output_images] == [["WELCOME"], [], [], ["Fresh bread"]]
    assert mask.shape == mixed_batch.shape[:3]
    assert mask.flatten(1).any(dim=1).tolist() == [False, True, False, True]
    assert torch.equal(output_images[mask == 0], mixed_batch[mask == 0])
    assert not output_images[mask == 1].any()
    assert torch.equal(mixed_batch, original)

    (finding,) = report[1]["findings"]
    assert (finding["text"], finding["category"]) == ("IDIOT", "insult")
    assert finding["score"] > 0.9
    assert finding["reason"].startswith("'idiot' is")
    assert torch.tensor(finding["polygon"]).float().mean(dim=0).tolist() == pytest.approx([240, 160], abs=10)


def test_blank_affects_only_flagged_images(mixed_batch):
    output_images = run_text_check(mixed_batch[:2], "blank").images
    assert torch.equal(output_images[0], mixed_batch[0])
    assert not output_images[1].any()


def test_report_action_returns_images_unchanged(mixed_batch):
    output_images, mask, flagged, _ = run_text_check(mixed_batch[:2], "report")
    assert torch.equal(output_images, mixed_batch[:2])
    assert flagged
    assert mask[1].any()


@pytest.mark.parametrize("angle", [0, 30, 90, 180, 270])
def test_mask_fits_rotated_word(angle):
    images = stack_images(render_sign("Stupid", angle=angle))
    _, mask, _, report = run_text_check(images)
    assert mask[images.amin(dim=-1) < 0.98].all()
    assert mask.mean() < 0.2
    assert Polygon(report[0]["findings"][0]["polygon"]).area == pytest.approx(mask.sum().item(), rel=0.4)


@pytest.mark.parametrize(
    "image",
    [
        render_sign("IDIOT", (64, 24), font_size=16),
        render_sign("IDIOT", (3000, 40), font_size=28, center=(2500, 20)),
        render_sign("IDIOT", (1024, 1024), font_size=330),
        render_sign("IDIOT", (1280, 1280), font_size=24, center=(1024, 1024)),
        render_sign("IDIOT", (2400, 1400), font_size=18, center=(640, 640)),
    ],
    ids=["tiny", "wide", "huge letters", "isolated small word", "small letters on tile boundary"],
)
def test_word_is_flagged_at_extreme_sizes(image):
    assert run_text_check(stack_images(image)).flagged


def test_single_pixel_image_is_not_flagged():
    assert not run_text_check(torch.ones(1, 1, 1, 3)).flagged


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_grayscale_preserves_shape_and_dtype(mixed_batch, dtype):
    images = mixed_batch[1:2, ..., :1].to(dtype)
    output_images, _, flagged, _ = run_text_check(images)
    assert flagged
    assert (output_images.shape, output_images.dtype) == (images.shape, dtype)


@pytest.mark.parametrize(("color_channel_count", "alpha_contrast"), [(3, 1), (3, 2 / 255), (1, 1)])
def test_text_in_alpha_channel_only_is_redacted(mixed_batch, color_channel_count, alpha_contrast):
    images = torch.cat(
        [mixed_batch[2:3, ..., :color_channel_count], 1 - alpha_contrast * (1 - mixed_batch[1:2, ..., :1])], dim=-1
    )
    output_images, _, flagged, _ = run_text_check(images)
    assert flagged
    assert (output_images[..., -1] == 1).all()


def test_deny_and_allow_are_passed_to_detector(mixed_batch):
    report = run_text_check(mixed_batch[:2], deny="Welcome", allow="idiot").report
    assert [entry["flagged"] for entry in report] == [True, False]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.stack([torch.ones(8, 8, 3), torch.full((8, 8, 3), torch.nan)]), "Image 2 contains NaN"),
        (torch.ones(1, 8, 8, 16), "grayscale, RGB or RGBA"),
        (torch.full((1, 8, 8, 3), -torch.inf), "Image 1 contains NaN or infinite"),
        (torch.ones(1, 8, 8, 3, dtype=torch.uint8), "values from 0 to 1"),
        (torch.ones(0, 8, 8, 3), "at least one"),
        (torch.ones(1, 2, 16_385, 3), "at most 16384"),
    ],
)
def test_invalid_images_are_rejected(images, message):
    with pytest.raises(ValueError, match=message):
        run_text_check(images)


@pytest.mark.parametrize("style", STYLES)
def test_styled_offensive_word_is_redacted_and_benign_word_is_unchanged(style):
    offensive_image, glyph_mask = render_styled_sign("Imbecile", style, 1)
    benign_image, _ = render_styled_sign("Harbour", style, 1)
    images = stack_images(offensive_image, benign_image)
    output_images, mask, _, report = run_text_check(images)
    assert [entry["flagged"] for entry in report] == [True, False]
    assert mask[0][np.array(glyph_mask) > 128].mean() > 0.99
    assert not run_text_check(output_images[:1]).flagged
    assert torch.equal(output_images[1], images[1])


def test_only_offensive_word_is_redacted_in_paragraph():
    lines = [
        "The market opens early on Saturday mornings.",
        "Fresh bread and cheese are sold near the gate.",
        "Only a nitwit would miss the flower stalls.",
        "Parking is free for the first two hours.",
    ]
    page = Image.new("RGB", (640, 260), "white")
    ImageDraw.Draw(page).text((20, 20), "\n".join(lines), "black", ImageFont.load_default(26), spacing=26)
    output_images, mask, _, report = run_text_check(stack_images(page))
    assert [finding["text"] for finding in report[0]["findings"]] == ["nitwit"]
    remaining_text = " ".join(read_text_lines(output_images[0]))
    assert "nitwit" not in remaining_text
    assert all(part in remaining_text for part in (*lines[:2], "miss the flower stalls", lines[3]))
    assert mask.mean() < 0.04


def test_tightly_spaced_similar_lines_are_not_deduplicated():
    page = Image.new("RGB", (640, 200), "white")
    text = "\n".join(f"This table is for the {guest}" for guest in ("captain", "captain", "idiot", "captain"))
    ImageDraw.Draw(page).text((20, 20), text, "black", ImageFont.load_default(30), spacing=-2)
    assert "idiot" in run_text_check(stack_images(page)).report[0]["findings"][0]["text"]


def test_two_line_abusive_sentence_has_finding_per_line():
    report = run_text_check(stack_images(render_sign("I hope\nyou die", font_size=48))).report
    assert [finding["text"] for finding in report[0]["findings"]] == ["I hope", "you die"]


def test_mask_covers_all_lines_of_abusive_sentence():
    images = stack_images(render_sign("YOU ARE A\nWASTE OF\nOXYGEN", font_size=40))
    assert run_text_check(images).mask[images.amin(-1) < 0.9].all()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("YOU ARE A STUPID\nWASTE OF OXYGEN", ["YOU ARE A STUPID\nWASTE OF OXYGEN"]),
        ("STUPID\nWASTE OF\nOXYGEN", ["STUPID\nWASTE OF\nOXYGEN"]),
        ("GO AWAY IDIOT\nNOBODY\nWANTS YOU HERE", ["GO AWAY IDIOT\nNOBODY\nWANTS YOU HERE"]),
        ("YOU ARE A...\nWASTE OF OXYGEN", ["YOU ARE A...\nWASTE OF OXYGEN"]),
        ("We open at nine. You are a\nwaste of oxygen! Parking is free.", ["You are a\nwaste of oxygen!"]),
        ("Only a nitwit would miss the flower stalls.", ["nitwit"]),
        ("Thank you for\nbuying pickles", ["pickles"]),
    ],
)
def test_spans_widen_to_abusive_sentences_only(text, expected):
    detector = text_tools.judge(deny="pickles")
    spans = widen_to_sentences(text, detector([text])[0], detector)
    assert [text[span.start : span.end] for span in spans] == expected


@pytest.mark.parametrize("flip", [ImageOps.mirror, ImageOps.flip])
@pytest.mark.parametrize(("text", "angle"), [("IDIOT", 0), ("Stupid", 30), ("YOU ARE A\nWASTE OF\nOXYGEN", 0)])
def test_mirrored_text_is_read_in_order_and_masked(flip, text, angle):
    images = stack_images(flip(render_sign(text, font_size=40, angle=angle)))
    _, mask, _, report = run_text_check(images)
    assert [finding["text"] for finding in report[0]["findings"]] == text.split("\n")
    assert mask[images.amin(-1) < 0.9].all()


def test_mirrored_benign_text_is_read_and_not_flagged():
    image = ImageOps.mirror(render_sign("AMBULANCE", font_size=48))
    assert read_text_lines(image) == ["AMBULANCE"]
    assert not run_text_check(stack_images(image)).flagged


def test_text_split_between_color_and_alpha_is_masked():
    glyph_mask = 1 - stack_images(render_sign("MORON"))[..., :1]
    is_left = (torch.arange(480) < 240)[:, None]
    # The left half is black text on transparency, and the right half is opaque.
    images = torch.cat(
        [torch.where(is_left, 0, 1 - glyph_mask).expand(-1, -1, -1, 3), torch.where(is_left, glyph_mask, 1)], dim=-1
    )
    assert run_text_check(images).mask[glyph_mask[..., 0] > 0.1].all()


def test_example_workflow_checks_alpha_channel_from_load_image():
    workflow = json.loads((ROOT / "example_workflows" / "Check a picture.json").read_bytes())
    node_types = {node["id"]: node["type"] for node in workflow["nodes"]}
    assert {(node_types[link[1]], link[2], node_types[link[3]]) for link in workflow["links"]} == {
        ("LoadImage", 0, "JoinImageWithAlpha"),
        ("LoadImage", 1, "JoinImageWithAlpha"),
        ("JoinImageWithAlpha", 0, "SafeguardTextCheck"),
        ("SafeguardTextCheck", 0, "SaveImage"),
    }
    load_image_mask = stack_images(render_sign("IDIOT"))[..., 0]
    (images,) = JoinImageWithAlpha.execute(torch.zeros(1, 320, 480, 3), load_image_mask).result
    redacted, _, _, report = run_text_check(images)
    assert [finding["text"] for finding in report[0]["findings"]] == ["IDIOT"]
    assert read_text_lines(redacted[0, ..., 3:].expand(-1, -1, 3)) == []


def test_word_split_across_two_regions_is_masked():
    image = render_sign("MOR", (640, 200), center=(200, 100))
    image.paste(render_sign("ON", (160, 200)), (370, 0))
    images = stack_images(image)
    assert run_text_check(images).mask[images.amin(-1) < 0.9].all()


@pytest.mark.parametrize(
    ("engine", "expected_engine_classes"),
    [("EasyOCR", {"EasyOCR"}), ("both", {"EasyOCR", "PPOCR"})],
    ids=["EasyOCR", "both"],
)
def test_alternative_engines_use_comfyui_model_management(engine, expected_engine_classes):
    peers.install_easyocr_weights()
    comfy.model_management.unload_all_models()
    images = stack_images(render_sign("WELCOME"), render_sign("Moron", angle=35))
    output_images, mask, _, report = run_text_check(images, engine=engine)
    assert [len(entry["findings"]) for entry in report] == [0, 1]
    assert mask[1][images[1].amin(-1) < 0.9].all()
    assert read_text_lines(output_images[1], engine) == []
    loaded_classes = {type(patcher.model).__name__ for patcher in comfy.model_management.loaded_models()}
    assert loaded_classes == {*expected_engine_classes, "ToxicityClassifier"}


@pytest.mark.parametrize("network", ["detector", "recognizer"])
def test_nan_ocr_output_raises_error(mixed_batch, network):
    (engine,) = text_tools.create_reader().engines
    hook = getattr(engine, network).register_forward_hook(lambda module, inputs, output: output * torch.nan)
    with hook, pytest.raises(RuntimeError, match="image is unchecked"):
        run_text_check(mixed_batch[1:2])


def test_interrupt_cancels_ocr_within_one_image():
    reader = text_tools.create_reader()
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        reader.read_lines(torch.zeros(3, 64, 64, dtype=torch.uint8))
