"""The pack's subdirectory of ComfyUI's models directory, and downloads into it."""

from collections.abc import Sequence
from pathlib import Path

import comfy.model_management
import comfy.utils
import folder_paths

from ..models import weights


def get_model_directory(subdirectory: str) -> Path:
    """Return the path of `models/safeguard/<subdirectory>`, which need not exist."""
    return Path(folder_paths.models_dir, "safeguard", subdirectory)


def fetch_files(downloads: Sequence[weights.Download], subdirectory: str) -> list[Path]:
    """Call `weights.fetch_files` with the current node's progress bar and ComfyUI's interrupt check."""
    on_progress = comfy.utils.ProgressBar(1).update_absolute
    check_interrupt = comfy.model_management.throw_exception_if_processing_interrupted
    return weights.fetch_files(downloads, get_model_directory(subdirectory), on_progress, check_interrupt)
