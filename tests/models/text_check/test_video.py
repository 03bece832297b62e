"""Tracking of offensive text across the frames of a video."""

from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageChops, ImageFilter

from safeguard.host import text_tools
from safeguard.models.text_check import pipeline, redaction
from safeguard.models.text_check.template_matching import Template
from safeguard.models.text_check.video import track_findings

from support.signs import render_sign, run_text_check, stack_images


def render_frame(x, blur=0, text="IDIOT"):
    return render_sign(text, font_size=40, center=(x, 160)).filter(ImageFilter.GaussianBlur(blur))


def find_offensive_text(images):
    return pipeline.find_offensive_regions(images, text_tools.create_reader(), text_tools.judge(), lambda: None)


def get_flags(images):
    return [entry["flagged"] for entry in run_text_check(images).report]


def test_moving_word_is_masked_in_frames_without_detection():
    images = stack_images(
        render_frame(150, 12),
        render_frame(170),
        render_frame(190, 12),
        render_frame(210, 12),
        render_frame(230),
        render_frame(250, 12),
    )
    images = torch.cat([images, stack_images(render_frame(250, text="HELLO"))])
    assert get_flags(images[2:3]) == [False]
    redacted, mask, _, report = run_text_check(images)
    assert [entry["flagged"] for entry in report] == [True] * 6 + [False]
    assert report[2]["findings"][0]["reason"] == "found in images 2 and 5 of the same shot"
    assert mask[:6][stack_images(*map(render_frame, range(150, 251, 20))).amin(-1) < 0.9].all()
    areas = mask[:6].sum((1, 2))
    assert areas.max() < 1.05 * areas.min()
    assert torch.equal(redacted[6], images[6])


def test_stationary_word_with_varying_blur_has_constant_mask():
    images = stack_images(*(render_frame(240, blur) for blur in (14, 9, 3, 0, 12)))
    _, mask, _, report = run_text_check(images)
    assert report[0]["findings"][0]["reason"].startswith("tracked from image")
    assert mask[0][images[3].amin(-1) < 0.9].all()
    assert (mask == mask[0]).all()


def track_single_detection(images, index):
    """Return the masks of `images`, given that the OCR read only frame `index`."""
    detections = [[] for _ in images]
    (detections[index],) = find_offensive_text(images[index : index + 1])
    return redaction.build_masks(images, track_findings(images, detections, [[] for _ in images]))


@pytest.mark.parametrize(
    "frames",
    [
        [render_frame(x) for x in range(0, 241, 30)],
        [render_sign("IDIOT", font_size=size) for size in (14, 16, 18, 21, 24, 27, 31, 35, 40)],
        [Image.blend(render_sign(""), render_frame(240), opacity) for opacity in (0.02, 0.05, 0.1, 0.3, 1)],
    ],
    ids=["slide", "zoom", "fade"],
)
def test_text_is_masked_in_all_frames_before_first_detection(frames):
    images = stack_images(*frames)
    assert track_single_detection(images, len(images) - 1)[images.amin(-1) < 0.99].all()


def test_tracking_does_not_continue_on_static_background():
    background = torch.rand(1, 320, 480, 3, generator=torch.Generator().manual_seed(0)) * 0.3 + 0.7
    masks = track_single_detection(
        background * stack_images(render_sign(""), render_sign(""), render_frame(240), render_sign("")), 2
    )
    assert masks.flatten(1).any(1).tolist() == [False, False, True, False]


def test_tracking_of_fading_text_ends_on_high_contrast_background():
    background = Image.new("RGB", (480, 320), "white")
    background.paste("gray", (0, 165, 480, 320))
    text = ImageChops.multiply(background, render_frame(240))
    images = stack_images(*(Image.blend(background, text, opacity) for opacity in [0] * 12 + [0.05, 0.1, 0.2, 0.3, 1]))
    (finding,) = find_offensive_text(images[-1:])[0]
    detections = [[replace(finding)] if index >= 15 else [] for index in range(len(images))]
    is_flagged = [bool(findings) for findings in track_findings(images, detections, [[] for _ in images])]
    assert all(is_flagged[12:])
    assert not any(is_flagged[:3])


def test_template_match_count_is_linear_in_frame_count(monkeypatch):
    images = stack_images(render_frame(240)).expand(60, -1, -1, -1)
    (finding,) = find_offensive_text(images[:1])[0]
    detections = [[replace(finding)] if index % 10 == 5 else [] for index in range(len(images))]
    calls = []

    def record_match(self, image, predicted):
        calls.append(predicted)
        return predicted, 1.0

    monkeypatch.setattr(Template, "find_match", record_match)
    assert all(len(findings) == 1 for findings in track_findings(images, detections, [[] for _ in images]))
    assert len(calls) < 3 * len(images)


def test_similar_benign_images_adjacent_to_detection_are_not_flagged():
    assert get_flags(stack_images(render_frame(200, text="IDIOM"), render_frame(200), render_sign(""))) == [
        False,
        True,
        False,
    ]
    sentences = [render_sign(f"YOU ARE A\n{ending}", font_size=40) for ending in ("WASTE OF AIR", "GOOD FRIEND")]
    assert get_flags(stack_images(*sentences)) == [True, False]


def test_unrelated_image_between_detections_is_not_flagged():
    unrelated_image = Image.radial_gradient("L").resize((480, 320)).convert("RGB")
    assert get_flags(stack_images(render_frame(200), unrelated_image, render_frame(200))) == [True, False, True]


def test_different_word_between_detections_is_not_flagged():
    assert get_flags(stack_images(render_frame(200), render_frame(200, text="HELLO"), render_frame(200))) == [
        True,
        False,
        True,
    ]


def test_distant_detections_are_not_linked():
    assert get_flags(stack_images(render_frame(70), render_frame(240, 12), render_frame(410))) == [True, False, True]
