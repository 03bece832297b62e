"""Installs the demo model and its text encoder in the directories that ComfyUI's stock loaders search."""

import filecmp
import os
from contextlib import suppress

from ...demo.files import T5_DIRECTORY_NAME, T5_DOWNLOAD, T5_FILENAME, WEIGHTS_PATH
from ...models.weights import PP_OCR, TOXIC_BERT, fetch_files
from ...utils import atomic
from ..environment import MODELS_DIRECTORY

T5_PATH = MODELS_DIRECTORY / "text_encoders" / T5_FILENAME


def install_weights() -> None:
    fetch_files([T5_DOWNLOAD], T5_PATH.parent)
    # SafeguardDemoModel reads the encoder from another directory. A hard link saves a second download.
    loader_directory = MODELS_DIRECTORY / "safeguard" / T5_DIRECTORY_NAME
    loader_directory.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        os.link(T5_PATH, loader_directory / T5_FILENAME)
    target_path = MODELS_DIRECTORY / "diffusion_models" / WEIGHTS_PATH.name
    if not (target_path.exists() and filecmp.cmp(WEIGHTS_PATH, target_path, shallow=False)):
        atomic.write_bytes(target_path, WEIGHTS_PATH.read_bytes())


def install_with_text_check() -> None:
    """Install the demo model, and download Text Check's OCR and toxicity models."""
    install_weights()
    fetch_files(PP_OCR, MODELS_DIRECTORY / "safeguard" / "pp-ocr")
    fetch_files(TOXIC_BERT, MODELS_DIRECTORY / "safeguard" / "toxic-bert")
