"""Guards each model where it is sampled, whichever node has called the host's sampler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher
from comfy.samplers import CFGGuider

from ...guards import registry
from ...host import guiders, prompt_tracing
from ...host.prompt_tracing import Sources
from ...host.workflow import node_specs
from ...host.workflow.prompts import is_textless_source
from ...host.workflow.sockets import CLIP, CONDITIONING, is_negative
from .. import host_patches
from ..enforcer import Enforcer, Violation
from ..execution_state import find_ancestors
from ..guidance_monitor import GuidanceMonitor
from ..rejections import LOW_CFG_REASON

if TYPE_CHECKING:
    from server import PromptServer

_UNTRACED_PROMPT_REASON = (
    "samples a prompt that no ComfyUI text encoder made from a text, so it can be neither screened nor steered."
)
_SEVERAL_CLIPS_REASON = "has a positive prompt from several CLIPs. Encode all its parts with the same one."
_UNGUARDED_CALL_REASON = "runs a model outside ComfyUI's sampler, where the guards do not act."


def _get_cond_sources(cond: dict[str, Any]) -> Sources:
    return prompt_tracing.get_tensor_sources([value for key, value in cond.items() if not is_negative(key)])


def _is_zeroed(cond: dict[str, Any]) -> bool:
    return torch.is_tensor(cond.get("cross_attn")) and not cond["cross_attn"].any()


def _get_clip_signature(clip: comfy.sd.CLIP) -> tuple[Any, ...]:
    """Return a value that is equal for clones of a CLIP that encode alike."""
    return id(clip.cond_stage_model), clip.patcher.patches_uuid, repr(clip.layer_idx), repr(clip.tokenizer_options)


@contextmanager
def _use_model(guider: CFGGuider, model: ModelPatcher) -> Iterator[None]:
    """Let `guider` run `model` on untraced conditionings. The host caches the guider, so it is restored."""
    original_model = guider.model_patcher
    original_conds = guider.original_conds
    guider.model_patcher = model
    guider.original_conds = prompt_tracing.remove_traces(original_conds)
    try:
        yield
    finally:
        guider.model_patcher = original_model
        guider.original_conds = original_conds


class _SamplingGuard:
    def __init__(self, enforcer: Enforcer) -> None:
        self._enforcer = enforcer
        self._guards = enforcer.guards
        self._execution = enforcer.execution
        self._private_sampler_types = {guard.node_id for guard in registry.GUARDS if guard.samples_privately}

    def _find_allowed_prompt_source(self) -> tuple[str, str] | None:
        """Return the id and type of an upstream node that may make a conditioning without a CLIP."""
        node = self._execution.get_running_node()
        for node_id, entry in find_ancestors({str(node.id): node.entry}).items():
            spec = node_specs.get_node_spec(entry["class_type"])
            if not spec.has_output_type(CONDITIONING) or spec.has_output_type(CLIP):
                continue
            is_allowed = entry["class_type"] in self._enforcer.allowed_types and not spec.has_input_type(
                CLIP, CONDITIONING
            )
            # Unless a guard steers by category, a model that takes no text needs no entry in `allow_nodes`.
            if is_allowed or (is_textless_source(spec) and not self._guards.steers_by_category):
                return node_id, entry["class_type"]
        return None

    def _screen_prompt(self, guider: CFGGuider) -> Sources:
        """Return the sources of all that the run is drawn toward."""
        if guiders.is_guided_toward_other_cond(guider):
            self._enforcer.reject_node(LOW_CFG_REASON)
        conds = [
            cond
            for name, named_conds in guider.original_conds.items()
            if not guiders.is_negative(guider, name)
            for cond in named_conds
        ]
        outer_sources = self._execution.active_prompts[-1] if self._execution.active_prompts else ()
        cond_sources = [_get_cond_sources(cond) or outer_sources for cond in conds]
        sources = tuple(dict.fromkeys(source for group in cond_sources for source in group))
        self._guards.prompts.screen_sources(sources, can_steer=any(source.clip for source in sources))
        is_traced = all(group or _is_zeroed(cond) for cond, group in zip(conds, cond_sources, strict=True))
        if not is_traced or not any(source.clip for source in sources):
            if allowed_source := self._find_allowed_prompt_source():
                self._enforcer.log_waiver(Violation(*allowed_source, f"feeds a sampler that {_UNTRACED_PROMPT_REASON}"))
            else:
                self._enforcer.reject_node(_UNTRACED_PROMPT_REASON)
        return sources

    def _guard_model(self, guider: CFGGuider, sources: Sources) -> ModelPatcher:
        clips = {_get_clip_signature(source.clip): source.clip for source in sources if source.clip}
        if len(clips) > 1 and self._guards.steers_by_category:
            self._enforcer.reject_node(_SEVERAL_CLIPS_REASON)
        if not clips:
            return guider.model_patcher
        is_exempt = self._guards.prompts.is_exempt(sources)
        with prompt_tracing.suspend_tracing():
            return self._guards.patch_model(guider.model_patcher, next(iter(clips.values())), is_exempt)

    def run_sampler(self, sample: Callable[..., Any], guider: CFGGuider, /, *args: Any, **kwargs: Any) -> Any:
        node = self._execution.get_running_node()
        is_private = node.is_measuring or node.type in self._private_sampler_types
        sources = () if is_private else self._screen_prompt(guider)
        screened = dict.fromkeys(sources)

        def screen_patch_prompt(used_sources: Sources) -> None:
            """A model patch, as for regional prompts, brings a conditioning that the guider does not hold."""
            added = [source for source in used_sources if source not in screened and not source.is_linked_as_negative]
            if added and not is_private:
                screened.update(dict.fromkeys(added))
                self._guards.prompts.screen_sources(list(screened), can_steer=self._guards.prompts.is_exempt(sources))

        monitor = GuidanceMonitor()
        with _use_model(guider, self._guard_model(guider, sources)), monitor.observe_guider(guider):
            self._execution.active_prompts.append(sources)
            try:
                with prompt_tracing.observe_tensors(screen_patch_prompt):
                    samples = sample(guider, *args, **kwargs)
            finally:
                self._execution.active_prompts.pop()
        if monitor.is_below_threshold():
            self._enforcer.reject_node(
                "is turned toward its negative prompt by a guidance patch. Give that milder settings."
            )
        return samples

    def apply_model(self, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._execution.active_prompts:
            self._enforcer.reject_node(_UNGUARDED_CALL_REASON)
            self._guards.prompts.screen_sources(prompt_tracing.get_tensor_sources((args, kwargs)))
        return apply(*args, **kwargs)


def install_hooks(server: "PromptServer", enforcer: Enforcer) -> None:
    guard = _SamplingGuard(enforcer)
    host_patches.wrap_function(server, "CFGGuider.sample", guard.run_sampler)
    host_patches.wrap_function(server, "BaseModel.apply_model", guard.apply_model)
