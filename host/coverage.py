"""Prevents a sampler from generating its negative prompt where the positive one is inactive.

ComfyUI predicts zeros for a step or a region that no positive conditioning covers. CFG then gives (1 - cfg) times
the negative prompt's prediction, which an inversion turns into an unguarded image.
"""

from typing import Any

import comfy.samplers
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from .conditioning import Cond, is_unlimited

_WRAPPER_KEY = "safeguard_coverage"
# ComfyUI divides by the total weight plus 1e-37, so a total near that scales the prediction down.
_MIN_WEIGHT = 1e-20
_WEIGHT_KEYS = ("timestep_start", "timestep_end", "area", "strength", "mask", "mask_strength", "uuid")


def _compute_weights(conds: list[Cond], x: Tensor, timestep: Tensor) -> Tensor:
    """Return the total weight that ComfyUI gives `conds` at each element of `x`."""
    weights = torch.zeros_like(x)
    for cond in conds:
        limits = {key: cond[key] for key in _WEIGHT_KEYS if key in cond}
        active = comfy.samplers.get_area_and_mult(limits | {"model_conds": {}}, x, timestep)
        if active is None:
            continue
        region = weights
        dimension_count = len(active.area or ()) // 2
        for dimension in range(dimension_count):
            region = region.narrow(dimension + 2, active.area[dimension_count + dimension], active.area[dimension])
        region += active.mult
    return weights


def _mask_uncovered_elements(
    executor: WrapperExecutor, x: Tensor, timestep: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Zero the prediction where no positive conditioning is active, which is ComfyUI's result at cfg 1."""
    denoised = executor(x, timestep, *args, **kwargs)
    positive = executor.class_obj.conds.get("positive")
    if not positive or any(map(is_unlimited, positive)):
        return denoised
    return denoised * (_compute_weights(positive, x, timestep) > _MIN_WEIGHT)


def add_coverage_guard(model: ModelPatcher) -> None:
    """Patch `model` in place, at most once. This wrapper runs outside those that a guard adds for one run."""
    if not model.get_wrappers(WrappersMP.PREDICT_NOISE, _WRAPPER_KEY):
        model.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, _WRAPPER_KEY, _mask_uncovered_elements)
