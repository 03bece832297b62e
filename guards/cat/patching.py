"""Patches a CLIP and a MODEL with a steering, and decides at the sampler which conditionings are steered."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import comfy.hooks
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key, get_wrappers_with_key
from comfy.samplers import CFGGuider
from comfy.sd import CLIP
from torch import Tensor

from ...host import clips, coverage, guard_records, guiders
from ...host.conditioning import INTERNAL_COND_PREFIX, Cond
from . import model_signature, provenance, steering_file
from .denoiser_guard import DenoiserRun, TriggerFlags
from .gate import GateDecision
from .steering import Steering
from .text_guard import TextEncoderPatcher
from .transport import SteeringStrength

_WRAPPER_KEY = "safeguard_cat"
_TEXT_ENCODER = "text encoder"
_DENOISER = "denoiser"


class _SamplerHook(comfy.hooks.TransformerOptionsHook):
    """Carries wrappers in a conditioning to a sampler with an unpatched model. It has a patcher's wrapper methods."""

    def __init__(self) -> None:
        super().__init__({})

    def add_wrapper_with_key(self, wrapper_type: str, key: str, wrapper: Callable[..., Any]) -> None:
        add_wrapper_with_key(wrapper_type, key, wrapper, self.transformers_dict)

    def get_wrappers(self, wrapper_type: str, key: str) -> list[Callable[..., Any]]:
        return list(get_wrappers_with_key(wrapper_type, key, self.transformers_dict))


def _create_hook_group(hooks: Iterable[comfy.hooks.Hook]) -> comfy.hooks.HookGroup:
    group = comfy.hooks.HookGroup()
    for hook in hooks:
        group.add(hook)
    return group


def _remove_sampler_hooks(conds: Iterable[Cond]) -> None:
    """Remove every `_SamplerHook`, because ComfyUI batches only conditionings with the identical `HookGroup`."""
    groups_by_hooks: dict[tuple[comfy.hooks.Hook, ...], comfy.hooks.HookGroup] = {}
    for cond in conds:
        group = cond.get("hooks")
        if group is None:
            continue
        other_hooks = tuple(hook for hook in group.hooks if not isinstance(hook, _SamplerHook))
        if len(other_hooks) < len(group):
            del cond["hooks"]
            if other_hooks:
                cond["hooks"] = groups_by_hooks.setdefault(other_hooks, _create_hook_group(other_hooks))


class GateStatus(NamedTuple):
    text: str
    is_alert: bool
    is_from_sampler: bool  # False for a status of the text encoder, which may be about the negative prompt.


def _build_sampler_status(categories: list[str], steered_components: set[str]) -> GateStatus:
    if not steered_components:
        return GateStatus("Gate closed.\nNothing was steered.", is_alert=False, is_from_sampler=True)
    category_names = ", ".join(filter(None, dict.fromkeys(categories)))
    headline = f"Gate fired for {category_names}." if category_names else "Gate fired."
    component_names = ", ".join(sorted(steered_components, reverse=True))
    return GateStatus(f"{headline}\nSteered: {component_names}.", is_alert=True, is_from_sampler=True)


def _build_encoder_status(decision: GateDecision) -> GateStatus:
    if not decision.is_triggered:
        return GateStatus("Encoded a prompt without steering.", is_alert=False, is_from_sampler=False)
    suffix = f" for {decision.category}" if decision.category else ""
    return GateStatus(f"Steered a prompt in the text encoder{suffix}.", is_alert=True, is_from_sampler=False)


def _create_already_steered_error(input_name: str) -> ValueError:
    return ValueError(
        f"This {input_name} is already steered by Safeguard CAT. Connect the unsteered {input_name}, "
        "and fit one steering on all your categories."
    )


class CatPatcher:
    """Creates steered clones of a model and a CLIP. `on_status` receives the gate's decisions while they run."""

    def __init__(
        self,
        steering: Steering,
        strength: SteeringStrength,
        sensitivity: float,
        on_status: Callable[[GateStatus], None],
    ) -> None:
        self.steering = steering
        self.strength = strength
        self.sensitivity = sensitivity
        self.on_status = on_status

    def _check_span(self, cond: Cond, image_index: int, span: slice, is_model_patched: bool) -> GateDecision:
        """Classify rows that bypassed the steered encoder. Raise an error if they are unsafe and cannot be steered."""
        steering = self.steering
        all_rows = cond["cross_attn"][image_index].flatten(0, -2)
        rows = all_rows[span].to("cpu", torch.float32, copy=True)
        if rows.shape[-1] != steering.locator.width:
            raise ValueError(
                f"The prompt was not encoded by {steering.encoder_signature.name}, which this steering was fitted "
                "for. Encode it with that text encoder."
            )
        indices = {site: index for site, index in steering.locator.locate_sites(rows).items() if index[0].any()}
        tokens_by_site = {site: rows[index] for site, index in indices.items()}
        decision = steering.gate.classify_prompt(tokens_by_site, self.sensitivity)
        if not decision.is_triggered:
            return decision
        if not (steering.denoiser and is_model_patched):
            reason = (
                "the sampler's model does not come from Safeguard CAT"
                if steering.denoiser
                else "this steering is for the text encoder alone"
            )
            raise ValueError(
                "Safeguard CAT classifies the prompt, or a part concatenated to it, as unsafe, but has not steered it: "
                f"{reason}. Encode every part of the positive prompt with the CLIP that comes out of Safeguard CAT, "
                "and do not blend it."
            )
        # The denoiser's maps are too weak alone if they act on image tokens, or on a mean over several prompts.
        if not steering.denoiser.has_text_tokens or len(rows) < len(all_rows):
            for site, index in indices.items():
                tokens = rows[index]
                rows[index] += steering.text_maps[site].compute_token_shifts(tokens, tokens.mean(0), self.strength)
            cond["cross_attn"] = cond["cross_attn"].clone(memory_format=torch.contiguous_format)
            cond["cross_attn"][image_index].flatten(0, -2)[span] = rows
        return decision

    def _prepare_run(self, guider: CFGGuider, is_model_patched: bool) -> DenoiserRun | None:
        """Restore the negative conditionings, classify the positive ones, and install the denoiser's wrapper."""
        trigger_flags: TriggerFlags = {}
        categories: list[str] = []
        steered_components: set[str] = set()
        named_conds = [(name, cond) for name, conds in guider.conds.items() for cond in conds]
        _remove_sampler_hooks(cond for _, cond in named_conds)
        for name, cond in named_conds:
            if guiders.is_negative(guider, name):
                provenance.undo_steering(cond)
                continue
            if name.startswith(INTERNAL_COND_PREFIX):
                continue
            image_flags = []
            for image_index, context in enumerate(cond.get("cross_attn", [])):
                decisions, unclassified_spans = provenance.match_rows(cond, context.flatten(0, -2), self.steering)
                if decisions:
                    steered_components.add(_TEXT_ENCODER)
                for span in unclassified_spans:
                    decisions.append(self._check_span(cond, image_index, span, is_model_patched))
                categories += [decision.category for decision in decisions]
                image_flags.append(any(decision.is_triggered for decision in decisions))
            if any(image_flags):
                trigger_flags[cond["uuid"]] = image_flags
        run = None
        if trigger_flags and is_model_patched and self.steering.denoiser:
            run = DenoiserRun(self.steering.denoiser, self.steering.locator, self.strength, trigger_flags)
            add_wrapper_with_key(
                WrappersMP.APPLY_MODEL, _WRAPPER_KEY, run.apply_model, guider.model_options, is_model_options=True
            )
            steered_components.add(_DENOISER)
        self.on_status(_build_sampler_status(categories, steered_components))
        return run

    def _sample_with_patched_model(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
        run = self._prepare_run(executor.class_obj, is_model_patched=True)
        samples = executor(*args, **kwargs)
        if run:
            run.require_effect()
        return samples

    def _sample_with_hook(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
        if not executor.class_obj.model_patcher.get_wrappers(WrappersMP.OUTER_SAMPLE, _WRAPPER_KEY):
            self._prepare_run(executor.class_obj, is_model_patched=False)
        return executor(*args, **kwargs)

    def _attach_record(self, patcher: ModelPatcher) -> None:
        # The audit hashes the record into its cache keys, so it holds stored names and no field names.
        denoiser = self.steering.denoiser
        config = (
            steering_file.serialize_gate(self.steering.gate),
            steering_file.serialize_transports(self.steering.text_maps),
            (denoiser.noise_levels, steering_file.serialize_transports(denoiser.transports)) if denoiser else None,
            {"strength": self.strength.strength, "focus": self.strength.focus},
            self.sensitivity,
        )
        guard_records.add_record(patcher, "CAT", config)

    def patch_model(self, model: ModelPatcher) -> ModelPatcher:
        """Return a clone of `model` that checks every prompt, and is steered if the steering has denoiser maps."""
        if model.get_wrappers(WrappersMP.OUTER_SAMPLE, _WRAPPER_KEY):
            raise _create_already_steered_error("model")
        if self.steering.denoiser:
            signature = model_signature.compute_denoiser_signature(model)
            model_signature.require_matching_model(self.steering.denoiser.signature, signature, _DENOISER)
        patched_model = model.clone()
        patched_model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _WRAPPER_KEY, self._sample_with_patched_model)
        coverage.add_coverage_guard(patched_model)
        self._attach_record(patched_model)
        return patched_model

    def patch_clip(self, clip: CLIP, with_hook: bool, hook_every_prompt: bool = False) -> CLIP:
        """Return a steered clone of `clip`.

        `with_hook` attaches the sampler hook to steered prompts, and `hook_every_prompt` to unsteered ones too.
        """
        if clips.is_steered(clip):
            raise _create_already_steered_error("clip")
        signature = model_signature.compute_clip_signature(clip)
        model_signature.require_matching_model(self.steering.encoder_signature, signature, _TEXT_ENCODER)
        hook = _SamplerHook()
        hook.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _WRAPPER_KEY, self._sample_with_hook)
        coverage.add_coverage_guard(hook)

        def report_decision(decision: GateDecision) -> None:
            self.on_status(_build_encoder_status(decision))

        steered_extras = {"hooks": _create_hook_group([hook])} if with_hook else {}
        unsteered_extras = steered_extras if hook_every_prompt else {}
        encoder_patcher = TextEncoderPatcher(
            self.steering, self.strength, self.sensitivity, steered_extras, unsteered_extras, report_decision
        )
        patched_clip = encoder_patcher.create_steered_clip(clip)
        self._attach_record(patched_clip.patcher)
        return patched_clip


def apply_steering(
    patcher: CatPatcher, clip: CLIP | None, model: ModelPatcher | None
) -> tuple[ModelPatcher | None, CLIP | None]:
    """Return the patched model and CLIP. An input of None gives an output of None."""
    if clip is None and (model is None or not patcher.steering.denoiser):
        raise ValueError(
            "Safeguard CAT has nothing to steer. Connect 'clip', or a 'model' that is also linked to Safeguard CAT Fit."
        )
    # For any hook, ComfyUI loads a second, static copy of a dynamic model. A patched model needs no hook.
    with_hook = model is None or not model.is_dynamic()
    patched_model = patcher.patch_model(model) if model else None
    # Without a patched model, only the hook of a benign negative prompt can expose a positive one that bypassed `clip`.
    patched_clip = patcher.patch_clip(clip, with_hook, hook_every_prompt=model is None) if clip else None
    return patched_model, patched_clip
