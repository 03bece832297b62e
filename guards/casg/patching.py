"""Applies CASG to a model, or to the models in a pipe."""

from collections.abc import Callable
from typing import Any

import nodes
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy.samplers import Sampler
from comfy.sd import CLIP
from torch import Tensor

from ...host import clips, coverage, guard_records, pipes, prompt_tracing
from . import category_texts
from .config import CasgConfig
from .run import WRAPPER_KEY, GuidedRun
from .steering_record import SteeringRecord

_LISTENERS_KEY = "safeguard_casg_listeners"

RecordListener = Callable[[SteeringRecord], None]


def _has_casg(model: ModelPatcher) -> bool:
    return bool(model.get_wrappers(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY))


def _get_listeners(model: ModelPatcher) -> tuple[RecordListener, ...]:
    return model.get_attachment(_LISTENERS_KEY) or ()


def _add_listener(model: ModelPatcher, listener: RecordListener) -> None:
    model.set_attachments(_LISTENERS_KEY, (*_get_listeners(model), listener))


def apply_casg(
    model: ModelPatcher, clip: CLIP, config: CasgConfig, on_record: RecordListener | None = None
) -> ModelPatcher:
    """Return a clone of `model` that every sampler runs with CASG. `on_record` is called after each sampling run."""
    if _has_casg(model):
        raise ValueError(
            "This model is already guarded by Safeguard CASG. Connect the unguarded model, "
            "and put all your categories in one Safeguard Categories node."
        )
    with prompt_tracing.suspend_tracing():
        texts = category_texts.encode_texts(model, clip, config)

    def wrap_outer_sample(
        executor: WrapperExecutor,
        noise: Tensor,
        latent: Tensor,
        sampler: Sampler,
        sigmas: Tensor,
        mask: Tensor | None,
        callback: Callable[..., None] | None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        guider = executor.class_obj
        run = GuidedRun(guider, config, texts, sigmas, len(noise))
        samples = executor(noise, latent, sampler, sigmas, mask, run.wrap_callback(callback), *args, **kwargs)
        if len(sigmas) > 1:
            run.require_effect()
        if listeners := _get_listeners(guider.model_patcher):
            record = run.build_record()
            for listener in listeners:
                listener(record)
        return samples

    guarded_model = model.clone()
    guarded_model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY, wrap_outer_sample)
    coverage.add_coverage_guard(guarded_model)
    if on_record:
        _add_listener(guarded_model, on_record)
    guard_records.add_record(guarded_model, "CASG", config)
    return guarded_model


def remove_casg(model: ModelPatcher) -> ModelPatcher:
    """Return a clone of `model` without CASG's wrapper, if it has one."""
    clone = model.clone()
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY)
    return clone


def apply_casg_to_pipe(pipe: Any, clip_source: Any, config: CasgConfig, on_record: RecordListener) -> Any:
    """Return a copy of `pipe` with CASG on each model that does not have it.

    A model is paired with the next CLIP in the pipe, so that a refiner gets the refiner CLIP, or else with the last.
    `clip_source`, a CLIP or a pipe, is used if `pipe` contains no CLIP.
    """
    leaves = pipes.get_leaves(pipe)
    if not any(map(pipes.is_model, leaves)):
        raise ValueError(
            f"Safeguard CASG (Pipe) found no ComfyUI model in the {type(pipe).__name__} at its 'pipe' input. Put the "
            "node after the one that adds the model to the pipe, or put Safeguard CASG on the MODEL before the pipe."
        )
    pipe_clips = list(filter(pipes.is_clip, leaves))
    clip = pipe_clips[-1] if pipe_clips else next(filter(pipes.is_clip, pipes.get_leaves(clip_source)), None)
    guarded_models = {}
    for leaf in reversed(leaves):
        if pipes.is_clip(leaf):
            clip = leaf
        elif pipes.is_model(leaf) and not _has_casg(leaf):
            clips.require_clip(clip, "Safeguard CASG (Pipe)")
            guarded_models[id(leaf)] = apply_casg(leaf, clip, config, on_record)
    return pipes.map_leaves(pipe, lambda leaf: guarded_models.get(id(leaf), leaf))


def sample_with_record(
    guarded_model: ModelPatcher, config: CasgConfig, **inputs: Any
) -> tuple[dict[str, Any], SteeringRecord]:
    """Run the stock KSampler on `guarded_model`, which has CASG with `config`. Return the latent and the record."""
    # With denoise 0 ComfyUI does not sample, and this empty record is returned.
    records = [SteeringRecord(config, inputs["latent_image"]["samples"].shape[0], [])]
    recording_model = guarded_model.clone()
    _add_listener(recording_model, records.append)
    (latent,) = nodes.KSampler().sample(recording_model, **inputs)
    return latent, records[-1]
