"""Redirects the directories of the in-process ComfyUI, so that cached fits and trainings are neither read nor left."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import folder_paths

from ..guards.cat import storage as cat_storage
from ..guards.text_layers import cache as text_layers_cache
from ..guards.text_lora import loading


@contextmanager
def redirect_directories(base_directory: Path) -> Iterator[None]:
    """Make `base_directory` the input directory, and move every directory that the pack writes to inside it.

    The subdirectories are `cat` (steering files), `text` (the text guards' cache), `loras`, `temp` and `output`.
    """
    subdirectories = {
        cat_storage.DIRECTORY.name: "cat",
        text_layers_cache.DIRECTORY.name: "text",
        loading.LORA_DIRECTORY_KEY: "loras",
    }
    # `ModelDirectory.register` does not modify an entry that has suffixes.
    model_paths = {
        directory_key: ([str(base_directory / subdirectory)], {".safetensors"})
        for directory_key, subdirectory in subdirectories.items()
    }
    with (
        patch.multiple(
            folder_paths,
            input_directory=str(base_directory),
            temp_directory=str(base_directory / "temp"),
            output_directory=str(base_directory / "output"),
        ),
        patch.dict(folder_paths.folder_names_and_paths, model_paths),
        patch.dict(folder_paths.filename_list_cache, clear=True),
    ):
        yield


@contextmanager
def use_temporary_directories() -> Iterator[Path]:
    """Apply `redirect_directories` to a temporary directory, and yield its path."""
    with tempfile.TemporaryDirectory() as directory, redirect_directories(Path(directory)):
        yield Path(directory)
