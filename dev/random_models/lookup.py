"""Finds the small random model for a file name in an official template."""

import re

from . import SPECS, core_auxiliary, image_auxiliary, image_specs, video_auxiliary, video_specs
from .auxiliary import AuxiliaryModel

TEMPLATE_SPECS = SPECS | image_specs.PROMPTLESS_SPECS | video_specs.PROMPTLESS_SPECS
_AUXILIARY_MODELS = [*core_auxiliary.MODELS, *image_auxiliary.MODELS, *video_auxiliary.MODELS]


def _find_longest_match(patterns: list[str], filename: str) -> int | None:
    """Return the index of the pattern that matches the most characters. An empty pattern matches nothing."""
    matches = {index: re.search(pattern, filename, re.IGNORECASE) for index, pattern in enumerate(patterns) if pattern}
    lengths = {index: len(match[0]) for index, match in matches.items() if match}
    return max(lengths, key=lengths.__getitem__, default=None)


def find_spec_key(denoiser_filename: str) -> str | None:
    index = _find_longest_match([spec.filename_pattern for spec in TEMPLATE_SPECS.values()], denoiser_filename)
    return None if index is None else list(TEMPLATE_SPECS)[index]


def find_auxiliary_model(loader_type: str, filename: str) -> AuxiliaryModel | None:
    candidates = [model for model in _AUXILIARY_MODELS if model.loader_type == loader_type]
    index = _find_longest_match([model.filename_pattern for model in candidates], filename)
    return None if index is None else candidates[index]
