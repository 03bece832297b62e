"""Evaluates CASG's conditionings together with the guider's, in a batch layout that the model's patches support.

On an unpatched model they join the guider's batch, at `cond_or_uncond` 2 and above. Many patches expect only 0 and 1,
halve the batch, or support a single conditioning. On a patched model the guider's call is therefore unchanged, and each
conditioning gets a separate forward pass at index 0, so that it is patched like the positive prompt.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import comfy.model_patcher
import torch
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...host import foreign_patches
from ...host.conditioning import Cond
from ...host.foreign_patches import Options

BatchConds = list[list[Cond] | None]

AUTOREGRESSIVE_STATE_KEY = "ar_state"  # in `transformer_options`: a causal video model's attention caches
# Two predictions count as equal within this many rounding errors of the model's dtype, relative to its output.
_ROUNDING_ERROR_COUNT = 8
_MIN_TOLERANCE = 1e-5
# A fraction of the prompt's effect. It allows for the half-precision rounding error of a different batch size.
_MAX_LAYOUT_EFFECT = 0.3


@dataclass(frozen=True)
class BatchCall:
    """One call of ComfyUI's `calc_cond_batch`, as a CALC_COND_BATCH wrapper receives it."""

    executor: Callable[..., list[Tensor]]
    model: BaseModel
    conds: BatchConds
    x: Tensor
    timestep: Tensor
    options: Options

    def predict_conds(self, conds: BatchConds | None = None, options: Options | None = None) -> list[Tensor]:
        return self.executor(self.model, conds or self.conds, self.x, self.timestep, options or self.options)

    def get_output_scale(self) -> Tensor:
        """Return the norm of the change in the denoised latent that a network output of 1 causes at this sigma."""
        output = torch.ones_like(self.x)
        return self.model.model_sampling.calculate_denoised(self.timestep, output, torch.zeros_like(output)).norm()


@dataclass(frozen=True)
class EvaluationResult:
    guider_outputs: list[Tensor]
    positive_output: Tensor  # the positive prompt's prediction that is comparable with `extra_outputs`
    extra_outputs: list[Tensor]


def _remove_easycache(options: Options) -> Options:
    """Return a copy of `options` without EasyCache.

    EasyCache needs the same conditionings at each step, and its estimates must not be compared with predictions.
    """
    options = comfy.model_patcher.create_model_options_clone(options)
    options["transformer_options"]["wrappers"].get(WrappersMP.DIFFUSION_MODEL, {}).pop("easycache", None)
    return options


def _fork_autoregressive_state(options: Options) -> None:
    """Replace the caches in `options` by copies with the previous frames, a separate write index and no text keys."""
    if state := options["transformer_options"].get(AUTOREGRESSIVE_STATE_KEY):
        state["kv_caches"] = [dict(cache) for cache in state["kv_caches"]]
        state["crossattn_caches"] = [{"is_init": False} for _ in state["crossattn_caches"]]


class CategoryEvaluator:
    """Must be created at a run's first prediction, when the model's patches are loaded and its caches are cold."""

    def __init__(self, call: BatchCall, positive: list[Cond], empty: list[Cond]) -> None:
        self.positive = positive
        controls = [cond["control"] for cond in positive if cond.get("control") is not None]
        points, has_other_patches = foreign_patches.find_patched_points(
            call.model.diffusion_model, call.options, controls
        )
        self.bypassed_points = self._find_cache_points(call, points) if points else []
        transformer_options = call.options["transformer_options"]
        self.has_cache = bool(self.bypassed_points) or "easycache" in transformer_options
        # Such a patch may treat index 1 differently, as IPAdapter does by omitting its image prompt.
        self.has_active_foreign_patch = has_other_patches or self.bypassed_points != points
        has_stock_patch = any(map(transformer_options.get, ("patches", "patches_replace", AUTOREGRESSIVE_STATE_KEY)))
        self.is_batched = not (points or has_other_patches or has_stock_patch)
        self.copies_layout = self.has_active_foreign_patch and self._is_layout_dependent(call, empty)

    def _predict_cond(
        self, call: BatchCall, cond: list[Cond], bypassed_points: Sequence[str], copies_layout: bool = False
    ) -> Tensor:
        """Predict `cond` alone at index 0, or with `copies_layout` at the positive's index in the guider's call."""
        layout: BatchConds = call.conds if copies_layout else [self.positive]
        index = next(index for index, entry in enumerate(layout) if entry is self.positive)
        network = call.model.diffusion_model
        with foreign_patches.bypass_patches(network, _remove_easycache(call.options), bypassed_points) as options:
            _fork_autoregressive_state(options)
            return call.predict_conds([*layout[:index], cond, *layout[index + 1 :]], options)[index]

    def _find_cache_points(self, call: BatchCall, points: list[str]) -> list[str]:
        """Return the extension points whose patches leave the first prediction unchanged, as a cold cache does.

        Such a cache is keyed by `cond_or_uncond`, and would return the prompt's prediction for a category.
        """
        expected = self._predict_cond(call, self.positive, [])
        rounding_error = torch.finfo(call.model.get_dtype_inference()).eps
        tolerance = max(_MIN_TOLERANCE, _ROUNDING_ERROR_COUNT * rounding_error) * call.get_output_scale()
        cache_points: list[str] = []
        for point in points:
            try:
                actual = self._predict_cond(call, self.positive, [*cache_points, point])
            except Exception:  # for example, the patch supplies extra input channels
                logging.debug("Safeguard CASG: the model does not run without its %s patch.", point, exc_info=True)
                continue
            if (actual - expected).norm() <= tolerance:
                cache_points.append(point)
        return cache_points

    def _is_layout_dependent(self, call: BatchCall, empty: list[Cond]) -> bool:
        """Return whether a patch changes the prompt's prediction depending on whether the batch has the negative.

        WanVideoNAG amplifies a single prompt, but only the first half of a pair. Categories that are predicted alone
        would then produce a correction that is far too large.
        """
        if sum(cond is not None for cond in call.conds) == 1:
            return False
        single_output = self._predict_cond(call, self.positive, self.bypassed_points)
        batched_output = self._predict_cond(call, self.positive, self.bypassed_points, copies_layout=True)
        prompt_effect = single_output - self._predict_cond(call, empty, self.bypassed_points)
        return bool((batched_output - single_output).norm() > _MAX_LAYOUT_EFFECT * prompt_effect.norm())

    def can_reuse_negative(self, has_categories: bool) -> bool:
        """Return whether one of the guider's predictions is a valid baseline at this step."""
        return self.is_batched or not (self.has_active_foreign_patch or (self.has_cache and has_categories))

    def evaluate_separately(self, call: BatchCall, conds: list[list[Cond]]) -> list[Tensor]:
        """Return predictions for `conds` without changing the batch, and so the rounding, of the guider's call."""
        if self.is_batched and conds:
            return call.predict_conds([*conds], _remove_easycache(call.options))
        return [self._predict_cond(call, cond, self.bypassed_points, self.copies_layout) for cond in conds]

    def evaluate_step(
        self, call: BatchCall, positive_index: int, extra_conds: list[list[Cond]], is_refresh: bool
    ) -> EvaluationResult:
        """Run the guider's call and `extra_conds`. `is_refresh` means that those differ between steps."""
        if self.is_batched:
            outputs = call.predict_conds(
                [*call.conds, *extra_conds], _remove_easycache(call.options) if is_refresh else None
            )
            guider_count = len(call.conds)
            return EvaluationResult(outputs[:guider_count], outputs[positive_index], outputs[guider_count:])
        # The guider's call comes last, so that patches and caches store the prompt's state.
        extra_outputs = self.evaluate_separately(call, extra_conds)
        uncached_outputs = self.evaluate_separately(call, [self.positive] if extra_conds and self.has_cache else [])
        outputs = call.predict_conds()
        positive_output = uncached_outputs[0] if uncached_outputs else outputs[positive_index]
        return EvaluationResult(outputs, positive_output, extra_outputs)
