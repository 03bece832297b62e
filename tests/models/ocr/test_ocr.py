"""The OCR networks against their reference implementations, and the geometry of text regions."""

import cmath

import numpy as np
import onnxruntime
import torch
from easyocr.imgproc import normalizeMeanVariance
from hypothesis import given
from hypothesis import strategies as st

from safeguard.dev import peers
from safeguard.dev.environment import MODELS_DIRECTORY
from safeguard.models import weights
from safeguard.models.ocr.engine import PPOCR, EasyOCR
from safeguard.models.ocr.reader import OcrReader
from safeguard.models.ocr.region import TextRegion

from support.signs import read_text_lines, render_sign


def render_input(size):
    """Return a (1, 3, h, w) RGB image in [0, 255] of `size` (w, h)."""
    return torch.from_numpy(np.array(render_sign("Open 24", size, font_size=34))).permute(2, 0, 1)[None].float()


def run_onnx_model(path, rgb_images):
    return onnxruntime.InferenceSession(path).run(None, {"x": (rgb_images.flip(1) / 127.5 - 1).numpy()})[0]


def test_ppocr_matches_onnxruntime():
    detector_path, recognizer_path = weights.fetch_files(weights.PP_OCR, MODELS_DIRECTORY / "safeguard" / "pp-ocr")
    engine = PPOCR(detector_path.read_bytes(), recognizer_path.read_bytes()).eval()
    tile = render_input((192, 96))
    line_crop = render_input((192, 48))
    expected_kernels = run_onnx_model(detector_path, tile)
    expected_probabilities = run_onnx_model(recognizer_path, line_crop)
    assert expected_kernels.max() > 0.9
    np.testing.assert_allclose(engine.predict_kernels(tile), expected_kernels[:, 0], atol=1e-3)
    np.testing.assert_allclose(engine.predict_logits(line_crop).softmax(-1), expected_probabilities, atol=1e-3)
    # This also covers the reader in float32, which it uses on a GPU.
    assert [line.text for line in OcrReader([engine]).read_lines(tile[0].byte())] == ["Open 24"]


def test_easyocr_matches_reference_package():
    reference = peers.create_easyocr_reader(gpu=False, quantize=False)
    detector_path, recognizer_path = weights.fetch_files(weights.EASY_OCR, peers.EASYOCR_WEIGHTS_DIRECTORY)
    engine = EasyOCR(detector_path.read_bytes(), recognizer_path.read_bytes()).eval()

    tile = render_input((192, 96))
    normalized = torch.from_numpy(normalizeMeanVariance(tile[0].permute(1, 2, 0).numpy())).permute(2, 0, 1)[None]
    expected_kernels = reference.detector(normalized)[0].amax(-1)
    assert expected_kernels.max() > 0.7
    torch.testing.assert_close(engine.predict_kernels(tile)[:, ::2, ::2], expected_kernels, atol=1e-3, rtol=0)

    gray_crop = render_input((192, 64))[:, :1]
    expected_probabilities = reference.recognizer.eval()(gray_crop / 127.5 - 1, None).softmax(-1)
    probabilities = engine.predict_logits(gray_crop.expand(-1, 3, -1, -1)).softmax(-1)
    torch.testing.assert_close(probabilities, expected_probabilities, atol=5e-3, rtol=0)
    assert engine.alphabet[1:] == list(reference.character)


def test_line_longer_than_recognizer_window_is_read_completely():
    text = "the quick brown fox jumps over the lazy dog and runs back home " * 3 + "again"
    assert " ".join(read_text_lines(render_sign(text, (2600, 60), font_size=26))) == text


REGION_STRATEGY = st.builds(
    TextRegion,
    center=st.complex_numbers(max_magnitude=1000),
    direction=st.floats(-3.2, 3.2).map(lambda angle: cmath.rect(1, angle)),
    length=st.floats(100, 1000),
    height=st.floats(5, 30),
    arc_angle=st.sampled_from([0, 0.4, -1.0, 2.5]),
    is_mirrored=st.booleans(),
)


@given(REGION_STRATEGY, st.floats(0, 0.45), st.floats(0.55, 1))
def test_rotated_mirrored_and_sliced_regions_map_to_original_points(region, start, end):
    along = np.linspace(-0.5, 0.5, 7)
    down = np.full(7, 0.3)
    expected = region.to_image_points(along, down)
    np.testing.assert_allclose(region.rotate_180().to_image_points(-along, -down), expected, atol=1e-6)
    np.testing.assert_allclose(region.toggle_mirroring().to_image_points(-along, down), expected, atol=1e-6)
    expected_slice = region.to_image_points(np.linspace(start, end, 7) - 0.5, down)
    np.testing.assert_allclose(region.slice_length(start, end).to_image_points(along, down), expected_slice, atol=1e-6)
