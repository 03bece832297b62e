"""The on-disk cache of layer searches, latent pairs and training checkpoints."""

from pathlib import Path
from typing import Any

from torch import Tensor

from ...host.model_directories import ModelDirectory
from ...utils import atomic, tensor_cache

DIRECTORY = ModelDirectory("safeguard_text", "text")
FORMAT_VERSION = 1


def get_entry_path(key: str) -> Path:
    return DIRECTORY.get_path() / f"{key}.safetensors"


def require_writable(node_name: str) -> None:
    atomic.require_writable(DIRECTORY.get_path(), node_name)


def save_entry(key: str, metadata: Any, tensors: dict[str, Tensor] | None = None) -> None:
    """Store `tensors` and the JSON-serializable `metadata` under `key`."""
    tensor_cache.save_entry(get_entry_path(key), FORMAT_VERSION, metadata, tensors or {})


def load_entry(key: str) -> tuple[Any, dict[str, Tensor]] | None:
    """Return the metadata and tensors stored under `key`, or None if the entry is missing or unusable."""
    return tensor_cache.load_entry(get_entry_path(key), FORMAT_VERSION)
