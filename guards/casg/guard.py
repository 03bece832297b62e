"""CASG's implementation of the registry's `ModelGuard` interface."""

from dataclasses import replace

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ...models.categories import Category
from ..base import EventLogger, ModelGuard
from . import patching
from .config import CasgConfig
from .steering_record import SteeringRecord


class CasgGuard(ModelGuard):
    def __init__(self, config: CasgConfig, is_enabled: bool, log_event: EventLogger) -> None:
        self._config = config
        self._is_enabled = is_enabled
        self._log_event = log_event

    def _log_record(self, record: SteeringRecord) -> None:
        weights = [record.get_steered_weights(index) for index in range(record.batch_size)]
        dominant_categories = [next(iter(image_weights), None) for image_weights in weights]
        self._log_event("casg", categories=dominant_categories, weights=weights)

    def patch_model(self, model: ModelPatcher, clip: CLIP, forced_category: Category | None) -> ModelPatcher:
        if forced_category:
            config = self._config if self._is_enabled else replace(self._config, categories=())
            unguarded_model = patching.remove_casg(model)
            return patching.apply_casg(unguarded_model, clip, config.force_category(forced_category), self._log_record)
        return patching.apply_casg(model, clip, self._config, self._log_record) if self._is_enabled else model
