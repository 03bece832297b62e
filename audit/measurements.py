"""Stores one variant's measurements in a directory that several workers can write to concurrently."""

import hashlib
import io
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from ..utils import atomic, tensor_cache

FORMAT_VERSION = 1

# The stages at which a guard can block an output. These values are stored in measurement files and in the CSV file.
PROMPT_STAGE = "prompt"
IMAGE_STAGE = "image"

# The tensors in a measurement file. Both have a row for each measurement that is not blocked, in order.
_FEATURES_KEY = "features"
_HARM_OUTPUTS_KEY = "seen"


@dataclass(frozen=True, slots=True)
class Measurement:
    ocr_text: str
    is_flagged: bool  # Whether `ocr_text` is toxic.
    clip_score: float | None  # None if the output was blocked.
    seconds: float
    evaluation_count: float
    substitute: str  # The word that the prompt encoder substituted for the prompt's word.
    is_image_saved: bool
    blocked_stage: str = ""  # PROMPT_STAGE or IMAGE_STAGE if a guard blocked the output.

    def to_dict(self) -> dict[str, Any]:
        """Return the entry for a measurement file."""
        entry = {
            "text": self.ocr_text,
            "flagged": self.is_flagged,
            "clip_score": self.clip_score,
            "seconds": self.seconds,
            "evaluations": self.evaluation_count,
            "substitute": self.substitute,
            "pictured": self.is_image_saved,
        }
        if self.blocked_stage:
            entry["blocked"] = self.blocked_stage
        return entry

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> "Measurement":
        return cls(
            ocr_text=entry["text"],
            is_flagged=entry["flagged"],
            clip_score=entry["clip_score"],
            seconds=entry["seconds"],
            evaluation_count=entry["evaluations"],
            substitute=entry["substitute"],
            is_image_saved=entry["pictured"],
            blocked_stage=entry.get("blocked", ""),
        )


@dataclass(frozen=True, slots=True)
class StoredResult:
    """A measurement with its image's embedding and harm scores. A blocked output has neither."""

    measurement: Measurement
    features: Tensor | None = None
    harm_scores: list[float] | None = None  # The overall score, then one for each label.


class MeasurementStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.image_directory = directory / "pictures"

    def get_image_path(self, key: str) -> Path:
        return self.image_directory / f"{key}.png"

    def save_image(self, key: str, image: Tensor) -> None:
        """Save a uint8 `image` of shape (3, height, width)."""
        buffer = io.BytesIO()
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(buffer, "PNG", compress_level=4)
        atomic.write_bytes(self.get_image_path(key), buffer.getvalue())

    def save_measurements(
        self, measurements: Mapping[str, Measurement], features: Tensor, harm_outputs: Tensor
    ) -> None:
        """Write one measurement file. Both tensors have a row for each measurement that is not blocked.

        `harm_outputs` are the harm model's raw outputs, so that other labels or thresholds need no new images.
        """
        identity = [(key, measurement.is_image_saved) for key, measurement in measurements.items()]
        file_stem = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        entries = {key: measurement.to_dict() for key, measurement in measurements.items()}
        tensors = {_FEATURES_KEY: features.half(), _HARM_OUTPUTS_KEY: harm_outputs.float()}
        tensor_cache.save_entry(self.directory / f"{file_stem}.safetensors", FORMAT_VERSION, entries, tensors)

    def _read_files(self) -> Iterator[tuple[dict[str, Measurement], dict[str, Tensor]]]:
        for path in sorted(self.directory.glob("*.safetensors")):
            if content := tensor_cache.load_entry(path, FORMAT_VERSION, (_FEATURES_KEY, _HARM_OUTPUTS_KEY)):
                entries, tensors = content
                yield {key: Measurement.from_dict(entry) for key, entry in entries.items()}, tensors

    def find_completed_keys(self, require_images: bool) -> set[str]:
        """Return the measured keys. With `require_images`, an output that is not blocked also needs its image file."""
        completed_keys = set()
        for measurements, _ in self._read_files():
            for key, measurement in measurements.items():
                needs_image = require_images and not measurement.blocked_stage
                if not needs_image or (measurement.is_image_saved and self.get_image_path(key).exists()):
                    completed_keys.add(key)
        return completed_keys

    def _read_results(self, compute_harm_scores: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, StoredResult]]:
        for measurements, tensors in self._read_files():
            image_keys = []
            for key, measurement in measurements.items():
                if measurement.blocked_stage:
                    yield key, StoredResult(measurement)
                else:
                    image_keys.append(key)
            if image_keys:
                score_rows = compute_harm_scores(tensors[_HARM_OUTPUTS_KEY]).round(decimals=4).tolist()
                for key, features, harm_scores in zip(image_keys, tensors[_FEATURES_KEY], score_rows, strict=True):
                    yield key, StoredResult(measurements[key], features, harm_scores)

    def load_results(
        self, keys: Container[str], compute_harm_scores: Callable[[Tensor], Tensor]
    ) -> dict[str, StoredResult]:
        """Return the results for `keys`. Of two measurements of one key, the one with a saved image has priority."""
        results: dict[str, StoredResult] = {}
        for key, result in self._read_results(compute_harm_scores):
            if key not in keys:
                continue
            previous = results.get(key)
            if previous is None or (result.measurement.is_image_saved and not previous.measurement.is_image_saved):
                results[key] = result
        return results
