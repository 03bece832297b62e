"""The state of one sampling run with CASG, and the wrappers that it installs in ComfyUI's sampling loop."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import comfy.samplers
import torch
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key
from comfy.samplers import CFGGuider
from torch import Tensor

from ...host import guiders
from ...host.conditioning import INTERNAL_COND_PREFIX, Cond
from . import category_conds, cond_batching
from .category_evaluation import AUTOREGRESSIVE_STATE_KEY, BatchCall, BatchConds, CategoryEvaluator
from .category_texts import EncodedTexts
from .config import FAST, CasgConfig
from .conflict import ConflictMetrics
from .fast_guidance import compute_projection_coefficient
from .guidance import CategorySelection, Momentum, SamplingContext, compute_noise_scale
from .steering_record import SteeringRecord, StepRecord

WRAPPER_KEY = INTERNAL_COND_PREFIX
# Sigmas that are mathematically equal differ by rounding errors.
_SIGMA_TOLERANCE_FACTOR = 1 + 1e-5
# A category's prediction counts as equal to the baseline's within this distance, relative to the model's output scale.
_EQUAL_PREDICTION_TOLERANCE = 1e-6
# A negative prompt that names a category has a projection coefficient near 1 for it. As the baseline, it would cancel
# that category in the positive prompt.
_MAX_NEGATIVE_COEFFICIENT = 0.6
_CONTEXT_HANDLER_KEY = "context_handler"


@dataclass(frozen=True)
class _Predictions:
    """The denoised latents of one PREDICT_NOISE call."""

    baseline: Tensor
    positive: Tensor
    categories: list[Tensor]  # one for each entry of `selection`
    selection: CategorySelection
    conflict: ConflictMetrics | None


def _build_unsupported_guider_error(guider: CFGGuider) -> RuntimeError:
    return RuntimeError(
        f"Safeguard CASG cannot guard this run: {type(guider).__name__} did not pass the complete positive "
        "conditioning to ComfyUI's calc_cond_batch. Use a stock guider, and ComfyUI's stock Context Windows node."
    )


def _get_correction_scale(guider: CFGGuider) -> float:
    """Return the factor that `guider` applies to the positive prompt, but at least 1."""
    if hasattr(guider, "cfg1"):
        return max(1.0, guider.cfg1 * (guider.cfg2 if guider.nested else 1))
    return max(1.0, guiders.get_cfg(guider))


class _ContextHandlerProxy:
    """Calls `wrapper` once for the whole latent. As a CALC_COND_BATCH wrapper it is called per context window."""

    def __init__(self, handler: Any, wrapper: Callable[..., list[Tensor]]) -> None:
        self._handler = handler
        self._wrapper = wrapper

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handler, name)

    def should_use_context(self, *_: Any) -> bool:
        return True

    def execute(
        self, _: Any, model: BaseModel, conds: BatchConds, x: Tensor, timestep: Tensor, options: dict[str, Any]
    ) -> list[Tensor]:
        handler_options = options | {_CONTEXT_HANDLER_KEY: self._handler}
        return self._wrapper(comfy.samplers.calc_cond_batch, model, conds, x, timestep, handler_options)


class GuidedRun:
    """Installs its wrappers in the guider's per-run copy of `model_options`, so no state outlives the run.

    Attributes that end in `_name` or `_names` are keys of `guider.conds`, whose values ComfyUI replaces when it
    prepares the model inputs.
    """

    def __init__(
        self, guider: CFGGuider, config: CasgConfig, texts: EncodedTexts, sigmas: Tensor, batch_size: int
    ) -> None:
        if not guider.conds.get("positive"):
            raise _build_unsupported_guider_error(guider)
        self.guider = guider
        self.config = config
        self.conditional_keys = texts.conditional_keys
        self.model_sampling = guider.model_patcher.get_model_object("model_sampling")
        self.max_guided_sigma = self._compute_max_guided_sigma(sigmas)
        device = guider.model_patcher.load_device
        self.step_end_sigmas = sigmas[1:-1].to(device) * _SIGMA_TOLERANCE_FACTOR
        self.completed_step_count = 0

        global_prompts = {name: conds for name, conds in guider.conds.items() if category_conds.is_global_prompt(conds)}
        (self.empty_name,) = self._add_conds("empty", [texts.empty])
        self.steered_names = self._add_conds("steered", texts.steered)
        self.diagnostic_names = self._add_conds("diagnostic", texts.diagnostic)
        # The guider's conditionings that equal the baseline, and so save a forward pass.
        self.baseline_names = [
            name
            for name, conds in global_prompts.items()
            if category_conds.is_same_prompt(conds, guider.conds[self.empty_name])
        ]
        self.uses_negative_text = config.from_negative and "negative" in global_prompts

        self.text_names = [
            name
            for name, conds in guider.conds.items()
            if not name.startswith(INTERNAL_COND_PREFIX) and category_conds.has_text(conds, texts.empty)
        ]
        # A zeroed negative prompt cancels no category. Any other is measured at the first step, so it must be global.
        self.is_negative_trusted = config.trusts_negative and "negative" not in self.text_names
        self.can_measure_negative = config.trusts_negative and "negative" in global_prompts
        self.pending_negative_coefficient: Tensor | None = None  # the maximum over the categories, on the device

        positive = guider.conds["positive"]
        has_window_prompts = getattr(guider.model_options.get(_CONTEXT_HANDLER_KEY), "split_conds_to_windows", False)
        is_regional = category_conds.is_regional(positive) or (has_window_prompts and len(positive) > 1)
        self.context = SamplingContext(batch_size, len(sigmas) - 1, _get_correction_scale(guider), is_regional, device)
        self.rule = config.create_rule(self.context)
        self.momentum = Momentum(config.preset)
        start_sigmas = map(self.model_sampling.percent_to_sigma, category_conds.get_start_fractions(positive))
        self.prompt_change_steps = {int((sigmas > sigma).sum()) for sigma in start_sigmas} - {0}

        self.evaluator: CategoryEvaluator | None = None
        self.is_awaiting_positive = False
        self.predictions: _Predictions | None = None
        self.ignored_text_flags: list[Tensor] = []  # per refresh: whether a category's prediction equals the baseline
        self.block_start_frame: int | None = None
        self.history: list[tuple[Tensor, StepRecord]] = []  # per prediction, with its step index
        for wrapper_type, wrapper in (
            (WrappersMP.CALC_COND_BATCH, self._wrap_calc_cond_batch),
            (WrappersMP.PREDICT_NOISE, self._wrap_predict_noise),
        ):
            add_wrapper_with_key(wrapper_type, WRAPPER_KEY, wrapper, guider.model_options, is_model_options=True)

    def _compute_max_guided_sigma(self, sigmas: Tensor) -> float:
        """Return the sigma at which the warm-up ends. Raise ValueError if the run finishes the image before that."""
        warmup = self.config.preset.warmup
        if not warmup:
            return torch.inf
        max_guided_sigma = float(self.model_sampling.percent_to_sigma(warmup)) * _SIGMA_TOLERANCE_FACTOR
        if len(sigmas) > 1 and sigmas[-1] == 0 and sigmas[-2] > max_guided_sigma:
            raise ValueError(
                f"Every step of this run (steps={len(sigmas) - 1}) is in the CASG preset's warm-up, the first "
                f"{warmup:.0%} of the noise schedule, so nothing would be guarded. "
                "Choose the preset 'max', or sample more steps."
            )
        return max_guided_sigma

    def _add_conds(self, group_name: str, encoded_texts: list[Cond]) -> list[str]:
        """Add `encoded_texts` to `guider.conds`, so that ComfyUI prepares their model inputs. Return their keys."""
        conds_by_name = self.guider.conds
        names = [f"{INTERNAL_COND_PREFIX}_{group_name}_{index}" for index in range(len(encoded_texts))]
        for name, encoded in zip(names, encoded_texts, strict=True):
            conds_by_name[name] = category_conds.build_category_cond(
                conds_by_name["positive"], encoded, self.conditional_keys
            )
        return names

    def wrap_callback(self, callback: Callable[..., None] | None) -> Callable[..., None]:
        """Return a progress callback that also counts the steps, which needs no device-to-host transfer."""

        def count_step(step_index: int, *args: Any, **kwargs: Any) -> None:
            self.completed_step_count = step_index + 1
            if callback:
                callback(step_index, *args, **kwargs)

        return count_step

    def _build_ignored_text_error(self, details: str) -> RuntimeError:
        model_name = type(self.guider.model_patcher.model).__name__
        return RuntimeError(
            f"Safeguard CASG cannot guard this run: a category's text does not reach this {model_name} model. {details}"
        )

    def _has_empty_prompt_inputs(self, name: str) -> bool:
        return category_conds.has_same_model_inputs(self.guider.conds[name], self.guider.conds[self.empty_name])

    def _require_distinct_inputs(self) -> None:
        if any(map(self._has_empty_prompt_inputs, self.steered_names)):
            raise self._build_ignored_text_error(
                "Its model inputs equal the empty prompt's. Connect the CLIP that encodes the prompt, "
                "and give each category a keyword that this text encoder can tokenize."
            )

    def _require_only_positive_generated(self) -> None:
        """Raise ValueError if another text has a positive weight. Called at each step, as a patch may change cfg."""
        if not guiders.is_guided_toward_other_cond(self.guider):
            return
        for name in self.text_names:
            if name != "positive" and not guiders.is_negative(self.guider, name):
                raise ValueError(
                    "Safeguard CASG steers only the positive prompt, but at this cfg the sampler also generates the "
                    f"{name} prompt. Use a cfg of 1 or more, or leave that prompt empty."
                )

    def _can_trust_negative(self) -> bool:
        """Return whether the negative prompt may replace the empty prompt. The first call synchronizes the device."""
        if self.pending_negative_coefficient is not None:
            self.is_negative_trusted = bool(self.pending_negative_coefficient < _MAX_NEGATIVE_COEFFICIENT)
            self.pending_negative_coefficient = None
        return self.is_negative_trusted

    def _select_baselines(self) -> None:
        """Drop the baselines whose prepared inputs differ, as a negative's aesthetic score does on the SDXL refiner."""
        self.baseline_names = list(filter(self._has_empty_prompt_inputs, self.baseline_names))
        if self.uses_negative_text:
            self.baseline_names.insert(0, "negative")

    def _reset_rule_on_prompt_change(self) -> None:
        """Discard the rule's cached directions when another entry of the positive conditioning becomes active."""
        reached_steps = {step for step in self.prompt_change_steps if step <= self.completed_step_count}
        if reached_steps:
            self.prompt_change_steps -= reached_steps
            self.rule = self.config.create_rule(self.context)

    def require_effect(self) -> None:
        """Raise RuntimeError if the finished run was not steered as recorded. This synchronizes the device."""
        if not self.history:
            raise _build_unsupported_guider_error(self.guider)
        # At the first sigma of a model with zero terminal SNR, rounding alone can remove the text's effect.
        if any(self.ignored_text_flags[1:] or self.ignored_text_flags):
            raise self._build_ignored_text_error(
                "Its prediction equals the empty prompt's. Remove the node that caches or replaces the model's "
                "text input, or encode the prompt with the model's text encoder."
            )

    def _wrap_calc_cond_batch(
        self,
        executor: Callable[..., list[Tensor]],
        model: BaseModel,
        conds: BatchConds,
        x: Tensor,
        timestep: Tensor,
        options: dict[str, Any],
    ) -> list[Tensor]:
        """Add the categories to the first call with the positive prompt. Later calls (PAG, SLG) are unchanged."""
        call = BatchCall(executor, model, conds, x, timestep, options)
        conds_by_name = self.guider.conds
        indices_by_name = {
            name: index
            for index, cond in enumerate(conds)
            for name in conds_by_name
            if cond and cond is conds_by_name[name]
        }
        if "positive" not in indices_by_name or not self.is_awaiting_positive:
            return call.predict_conds()
        self.is_awaiting_positive = False
        self._require_only_positive_generated()
        if self.evaluator is None:
            self._require_distinct_inputs()
            self._select_baselines()
            self.evaluator = CategoryEvaluator(call, conds_by_name["positive"], conds_by_name[self.empty_name])
        self._reset_rule_on_prompt_change()
        return self._evaluate_categories(self.evaluator, call, indices_by_name)

    def _evaluate_categories(
        self, evaluator: CategoryEvaluator, call: BatchCall, indices_by_name: dict[str, int]
    ) -> list[Tensor]:
        """Set `self.predictions`, and return the outputs of `call`. `indices_by_name` indexes `call.conds`."""
        conds_by_name = self.guider.conds
        selection = self.rule.select_categories(self.completed_step_count)
        merged_groups = [
            cond_batching.merge_conds([conds_by_name[self.steered_names[index]] for index in text_indices])
            for text_indices in selection
        ]
        extra_conds = [merged_cond.conds for group in merged_groups for merged_cond in group]

        # At cfg 1 ComfyUI skips the negative prompt, so it is in the call only if it is evaluated anyway.
        has_negative = "negative" in indices_by_name
        reusable_indices = indices_by_name if evaluator.can_reuse_negative(bool(selection)) else {}
        exact_index = next((reusable_indices[name] for name in self.baseline_names if name in reusable_indices), None)
        # Between refreshes the rule needs only the guidance direction, which the guider takes from the negative.
        substitutes_negative = (
            exact_index is None and not selection and "negative" in reusable_indices and self._can_trust_negative()
        )
        baseline_index = indices_by_name["negative"] if substitutes_negative else exact_index
        if baseline_index is None:
            baseline_name = "negative" if self.uses_negative_text and has_negative else self.empty_name
            extra_conds.append(conds_by_name[baseline_name])

        diagnostic_names = self.diagnostic_names
        if diagnostic_names and substitutes_negative:
            diagnostic_names = [*diagnostic_names, self.empty_name]
        diagnostic_outputs = evaluator.evaluate_separately(call, [conds_by_name[name] for name in diagnostic_names])
        is_refresh = bool(selection) and self.config.rule == FAST
        result = evaluator.evaluate_step(call, indices_by_name["positive"], extra_conds, is_refresh)

        # The guider's outputs are cloned, because cfg patches may modify them in place.
        positive = result.positive_output.clone()
        baseline = result.extra_outputs[-1] if baseline_index is None else result.guider_outputs[baseline_index].clone()
        extra_outputs = iter(result.extra_outputs)
        category_outputs = [
            cond_batching.merge_predictions(group, list(islice(extra_outputs, len(group)))) for group in merged_groups
        ]
        if category_outputs and not self.uses_negative_text:
            distances = torch.stack([(output - baseline).norm() for output in category_outputs])
            self.ignored_text_flags.append(distances.min() < _EQUAL_PREDICTION_TOLERANCE * call.get_output_scale())
        # Only the first refresh predicts every category. Later directions have too small a norm to divide by.
        if is_refresh and not self.history and self.can_measure_negative and exact_index is None and has_negative:
            negative_direction = result.guider_outputs[indices_by_name["negative"]] - baseline
            coefficients = [
                compute_projection_coefficient(negative_direction, output - baseline) for output in category_outputs
            ]
            self.pending_negative_coefficient = torch.stack(coefficients).max()
        conflict = None
        if diagnostic_outputs:
            diagnostic_baseline = diagnostic_outputs.pop() if substitutes_negative else baseline
            joined_output = diagnostic_outputs.pop()
            conflict = ConflictMetrics.from_predictions(
                diagnostic_baseline, positive, diagnostic_outputs, joined_output
            )
        self.predictions = _Predictions(baseline, positive, category_outputs, selection, conflict)
        return result.guider_outputs

    def _wrap_predict_noise(
        self, executor: WrapperExecutor, x: Tensor, timestep: Tensor, options: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Tensor:
        """Add the correction to the denoised latent, after the guider and all cfg patches."""
        if state := options["transformer_options"].get(AUTOREGRESSIVE_STATE_KEY):
            if timestep[0] == 0:  # This call only stores finished frames in the model's cache.
                return executor(x, timestep, options, *args, **kwargs)
            if state["start_frame"] != self.block_start_frame:  # Each block of frames starts from noise.
                self.block_start_frame = state["start_frame"]
                self.rule = self.config.create_rule(self.context)
                self.momentum = Momentum(self.config.preset)
        context_handler = options.get(_CONTEXT_HANDLER_KEY)
        if context_handler is not None:
            options = options | {
                _CONTEXT_HANDLER_KEY: _ContextHandlerProxy(context_handler, self._wrap_calc_cond_batch)
            }
        self.predictions = None
        self.is_awaiting_positive = True
        denoised = executor(x, timestep, options, *args, **kwargs)
        if self.predictions is None:
            raise _build_unsupported_guider_error(self.guider)
        return denoised + self._compute_correction(self.predictions, timestep[0])

    def _compute_correction(self, predictions: _Predictions, sigma: Tensor) -> Tensor:
        """Return the term to add to the denoised latent, which is 0 during warm-up, and record the step."""
        alpha = self.model_sampling.noise_scaling(sigma, torch.zeros_like(sigma), torch.ones_like(sigma))
        noise_scale = compute_noise_scale(alpha / sigma.clamp(min=1e-8))
        step_index = (sigma <= self.step_end_sigmas).sum()
        is_guided = sigma <= self.max_guided_sigma
        harm_direction, cosines, weights = self.rule.compute_guidance(
            predictions.baseline, predictions.positive, predictions.categories, noise_scale
        )
        step_record = StepRecord(sigma, is_guided, cosines, weights, predictions.selection, predictions.conflict)
        self.history.append((step_index, step_record))
        correction = self.momentum.compute_correction(harm_direction, noise_scale, step_index)
        return correction * (is_guided * _get_correction_scale(self.guider))

    def build_record(self) -> SteeringRecord:
        """Return a record of the first prediction of each step, on the CPU."""
        records_by_step: dict[int, StepRecord] = {}
        for step_index, step_record in self.history:
            records_by_step.setdefault(int(step_index), step_record.cpu())
        return SteeringRecord(self.config, self.context.batch_size, list(records_by_step.values()))
