"""Versioned cache files of tensors and JSON metadata. An invalid file is a cache miss."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from . import tensor_files

_VERSION_KEY = "version"
_JSON_KEY = "facts"


def save_entry(path: Path, version: int, metadata: Any, tensors: dict[str, Tensor]) -> None:
    """Write a cache file. `metadata` is any JSON-serializable value."""
    tensor_files.save_tensors(path, tensors, {_VERSION_KEY: str(version), _JSON_KEY: json.dumps(metadata)})


def load_entry(path: Path, version: int, names: Iterable[str] | None = None) -> tuple[Any, dict[str, Tensor]] | None:
    """Return the metadata and the tensors in `names` (by default all tensors), or None for a cache miss."""
    if not path.exists():
        return None
    try:
        tensors, file_metadata = tensor_files.load_tensors(path)
        if file_metadata.get(_VERSION_KEY) != str(version):
            raise ValueError(f"it has version {file_metadata.get(_VERSION_KEY)}, expected {version}")
        if names is not None:
            tensors = {name: tensors[name] for name in names}
        return json.loads(file_metadata[_JSON_KEY]), tensors
    except (ValueError, KeyError) as error:
        logging.warning("Safeguard recomputes the invalid cache file %s: %s", path.name, error)
        return None
