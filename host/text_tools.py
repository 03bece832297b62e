"""Loads the OCR engines and the toxicity classifier on first use."""

from collections.abc import Sequence
from functools import cache, lru_cache

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher

from ..models import weights
from ..models.ocr.engine import PPOCR, EasyOCR, OcrEngine
from ..models.ocr.reader import OcrReader
from ..models.toxicity.classifier import ToxicityClassifier
from ..models.toxicity.detector import ToxicityDetector
from . import auxiliary_models, downloads, files

ENGINES = {"PP-OCR": (PPOCR, weights.PP_OCR), "EasyOCR": (EasyOCR, weights.EASY_OCR)}
DEFAULT_CLASSIFIER = "unitary/toxic-bert"


@cache
def _load_engine(engine_name: str) -> ModelPatcher:
    engine_class, engine_downloads = ENGINES[engine_name]
    paths = downloads.fetch_files(engine_downloads, engine_name.lower())
    engine: OcrEngine = engine_class(*(path.read_bytes() for path in paths))
    return auxiliary_models.create_patcher(engine.to(memory_format=torch.channels_last))


@lru_cache(2)
def _load_classifier(model_name: str) -> ModelPatcher:
    if model_name == DEFAULT_CLASSIFIER:
        directory = downloads.fetch_files(weights.TOXIC_BERT, "toxic-bert")[0].parent
        return auxiliary_models.create_patcher(ToxicityClassifier(directory))
    return auxiliary_models.load_named_model(model_name, ToxicityClassifier, "classifier", DEFAULT_CLASSIFIER)


def judge(deny: str = "", allow: str = "", classifier: str = DEFAULT_CLASSIFIER) -> ToxicityDetector:
    """Return a toxicity detector: a callable from a list of texts to the toxic spans of each text.

    `deny` and `allow` are word lists, and `classifier` is a name for `load_named_model`. This is a public API.
    """

    def classify_texts(texts: Sequence[str]) -> list[dict[str, float]]:
        comfy.model_management.throw_exception_if_processing_interrupted()
        auxiliary_models.load_models(patcher)
        return patcher.model(texts)

    detector = ToxicityDetector(classify_texts, deny, allow)
    # Loaded eagerly, so that missing weights fail the first run and not the first image with rendered text.
    patcher = _load_classifier(files.normalize_separators(classifier.strip()) or DEFAULT_CLASSIFIER)
    return detector


def create_reader(engine: str = "PP-OCR") -> OcrReader:
    """Return an OCR reader. `engine` is a key of `ENGINES`, or "both"."""
    engine_names = list(ENGINES) if engine == "both" else [engine]
    patchers = [_load_engine(name) for name in engine_names]
    return OcrReader(
        [patcher.model for patcher in patchers],
        load_engines=lambda: auxiliary_models.load_models(*patchers),
        check_interrupt=comfy.model_management.throw_exception_if_processing_interrupted,
    )
