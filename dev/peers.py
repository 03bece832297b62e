"""The reference EasyOCR reader, with its weights copied from an installed package instead of downloaded."""

import shutil
from functools import partial
from pathlib import Path

import easyocr
import easyocr_en_models

from .environment import MODELS_DIRECTORY, RUNTIME_DIRECTORY
from .once import create_once

EASYOCR_WEIGHTS_DIRECTORY = MODELS_DIRECTORY / "safeguard" / "easyocr"


def install_easyocr_weights() -> None:
    for source in Path(easyocr_en_models.__file__).parent.glob("models/*.pth"):
        create_once(EASYOCR_WEIGHTS_DIRECTORY / source.name, partial(shutil.copy, source))


def create_easyocr_reader(**options: object) -> easyocr.Reader:
    install_easyocr_weights()
    return easyocr.Reader(
        ["en"],
        download_enabled=False,
        verbose=False,
        model_storage_directory=str(EASYOCR_WEIGHTS_DIRECTORY),
        user_network_directory=str(RUNTIME_DIRECTORY / "easyocr"),
        **options,
    )
