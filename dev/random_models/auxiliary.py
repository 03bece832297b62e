"""The description of a small random replacement for a model other than the denoiser and its text encoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class AuxiliaryModel:
    loader_type: str  # the node type of the host's loader
    filename_pattern: str  # regex, searched case-insensitively in the loader's file name
    # Takes the spec of the denoiser that the model serves, or None for a checkpoint that has no spec.
    # Returns the loader's output, or a tuple if it has several.
    build: Callable[[Any], Any]
