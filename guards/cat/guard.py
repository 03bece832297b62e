"""Implements the registry's `ModelGuard` interface for CAT."""

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ...host import clips
from ...models.categories import Category
from ..base import EventLogger, ModelGuard
from . import patching, storage
from .transport import SteeringStrength


class CatGuard(ModelGuard):
    def __init__(self, file_name: str, strength: float, sensitivity: float, log_event: EventLogger) -> None:
        self._log_event = log_event
        steering = storage.load_steering(file_name)
        self._patcher = patching.CatPatcher(steering, SteeringStrength(strength), sensitivity, self._log_status)
        steering_path = storage.DIRECTORY.find_file(file_name)
        self.required_files = [steering_path] if steering_path else []

    def _log_status(self, status: patching.GateStatus) -> None:
        if status.is_from_sampler:
            self._log_event("cat", fired=status.is_alert)

    def patch_clip(self, clip: CLIP) -> CLIP:
        return clips.get_or_compute(clip, self, lambda: self._patcher.patch_clip(clip, with_hook=False))

    def patch_model(self, model: ModelPatcher, clip: CLIP, forced_category: Category | None) -> ModelPatcher:
        return self._patcher.patch_model(model)
