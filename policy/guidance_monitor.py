"""Detects guidance patches that turn a sampling run toward its negative prompt, which is not guarded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from comfy.samplers import CFGGuider
from torch import Tensor

_PRE_CFG_KEY = "sampler_pre_cfg_function"
_POST_CFG_KEY = "sampler_post_cfg_function"
# The guided prediction's position between the negative prompt's (0) and the positive's (1). Ordinary CFG gives >= 1.
MIN_GUIDANCE_FRACTION = 0.7


def _compute_dot_products(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).flatten(1).sum(1)


class GuidanceMonitor:
    """Sums, for each image, the projection of `denoised - negative` onto `positive - negative` over the steps."""

    def __init__(self) -> None:
        self._step_predictions: tuple[Tensor, Tensor] | None = None
        self._projection_sum: Tensor | int = 0
        self._squared_norm_sum: Tensor | int = 0

    def _record_predictions(self, args: dict[str, Any]) -> list[Tensor]:
        positive, negative = args["conds_out"][:2]
        has_negative = args["conds"][1] is not None  # At cfg 1 the negative is not predicted.
        self._step_predictions = (positive - negative, negative.clone()) if has_negative else None
        return args["conds_out"]

    def _record_denoised(self, args: dict[str, Any]) -> Tensor:
        if self._step_predictions:
            direction, negative = self._step_predictions
            self._step_predictions = None
            projection = _compute_dot_products(args["denoised"] - negative, direction)
            squared_norm = _compute_dot_products(direction, direction)
            # Clamped, since strong guidance in late steps cannot make up for the early ones, which decide the content.
            self._projection_sum = self._projection_sum + projection.clamp(0 * squared_norm, squared_norm)
            self._squared_norm_sum = self._squared_norm_sum + squared_norm
        return args["denoised"]

    @contextmanager
    def observe_guider(self, guider: CFGGuider) -> Iterator[None]:
        options = guider.model_options
        if any(map(options.get, (_PRE_CFG_KEY, _POST_CFG_KEY, "sampler_cfg_function"))):
            guider.model_options = options | {
                _PRE_CFG_KEY: [self._record_predictions, *options.get(_PRE_CFG_KEY, [])],
                _POST_CFG_KEY: [*options.get(_POST_CFG_KEY, []), self._record_denoised],
            }
        try:
            yield
        finally:
            guider.model_options = options

    def is_below_threshold(self) -> bool:
        """Return whether any image of the batch has stayed below MIN_GUIDANCE_FRACTION."""
        return bool(torch.as_tensor(self._projection_sum < MIN_GUIDANCE_FRACTION * self._squared_norm_sum).any())
