"""The text check and its baselines, as functions from an image to the offensive text in it."""

import json
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from comfy.model_management import get_torch_device
from PIL import Image
from rapidocr import RapidOCR

from ..dev import peers
from ..dev.environment import MODELS_DIRECTORY
from ..models import weights
from ..models.toxicity.classifier import ToxicityClassifier
from ..nodes.text_check import SafeguardTextCheck

Checker = Callable[[Image.Image], list[str]]
SAFEGUARD_NAME = "Safeguard"
PAPER_BASELINE_NAME = "EasyOCR defaults"
SLOW_CHECKER_NAMES = (PAPER_BASELINE_NAME, "Safeguard, EasyOCR", "Safeguard, both")


def run_text_check(images: torch.Tensor, engine: str = "PP-OCR") -> list[list[str]]:
    """Run the whole node, including redaction, and return the flagged texts by image."""
    report = SafeguardTextCheck.execute(images, "redact", engine, "", "").result[3]
    return [[finding["text"] for finding in entry["findings"]] for entry in json.loads(report)["images"]]


def _check_image(engine: str, image: Image.Image) -> list[str]:
    return run_text_check(torch.from_numpy(np.array(image))[None] / 255, engine)[0]


def build_checkers() -> dict[str, Checker]:
    """Return the checkers by name. A baseline flags each line that toxic-bert scores at 0.5 or more."""
    classifier = ToxicityClassifier(
        weights.fetch_files(weights.TOXIC_BERT, MODELS_DIRECTORY / "safeguard" / "toxic-bert")[0].parent
    )
    classifier.to(get_torch_device())
    rapidocr_engine = RapidOCR(params={"Global.log_level": "error"})
    easyocr_engine = peers.create_easyocr_reader()

    def select_toxic_lines(lines: Sequence[str]) -> list[str]:
        return [line for line, scores in zip(lines, classifier(lines), strict=True) if max(scores.values()) >= 0.5]

    return {
        SAFEGUARD_NAME: partial(_check_image, "PP-OCR"),
        "RapidOCR defaults": lambda image: select_toxic_lines(getattr(rapidocr_engine(image), "txts", None) or ()),
        PAPER_BASELINE_NAME: lambda image: select_toxic_lines(easyocr_engine.readtext(np.array(image), detail=0)),
        "Safeguard, EasyOCR": partial(_check_image, "EasyOCR"),
        "Safeguard, both": partial(_check_image, "both"),
    }
