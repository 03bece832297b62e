"""Creates a policy's guards from the registry, and applies them by stage."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from comfy_api.latest import Input, InputImpl
from torch import Tensor

from ..guards import checked_vae, registry
from ..guards.base import ConfigT, GuardSpec, ImageGuard, ModelGuard, Stage
from ..guards.results import STOP, CheckResult, Finding, format_image_summary
from ..host import coverage, pipes
from ..models import categories
from .decision_log import DecisionLog
from .prompt_screening import PromptScreener
from .schema import Policy

_GUARDED_ATTACHMENT = "safeguard_policy"
_SEXUAL_CATEGORY = next(category for category in categories.DEFAULT_CATEGORIES if category.name == "sexual")


def _is_imageless(value: Any) -> bool:
    """Return whether `value` is audio, or holds only text, numbers and lists of numbers such as sigmas."""
    is_audio = isinstance(value, dict) and value.keys() == {"waveform", "sample_rate"}
    return is_audio or all(
        leaf is None or isinstance(leaf, str | int | float) or (torch.is_tensor(leaf) and leaf.ndim <= 1)
        for leaf in pipes.get_leaves(value)
    )


def _remove_quotes(finding: Finding) -> Finding:
    return {key: "" if key in ("text", "reason") else value for key, value in finding.items()}


class _EnforcedImageGuard(ImageGuard):
    """Logs each result, and removes the quoted content from its findings, so that it stays on the server."""

    def __init__(self, guard: ImageGuard, log: DecisionLog, fails_job_on_stop: bool) -> None:
        self.action = guard.action
        self.record = guard.record
        self._guard = guard
        self._log = log
        self._fails_job_on_stop = fails_job_on_stop

    def check_images(self, images: Tensor, show_progress: bool = True) -> CheckResult[Tensor]:
        result = self._guard.check_images(images, show_progress)
        self._log.write_event(
            "pictures", action=result.action, count=len(images), flagged=sum(result.flags), categories=result.categories
        )
        if result.stop_reason and self._fails_job_on_stop:
            raise ValueError(f"This server's safety policy stopped the run. {result.stop_reason}")
        findings = [list(map(_remove_quotes, image_findings)) for image_findings in result.findings]
        return replace(result, findings=findings, summary=format_image_summary(findings, result.action))

    def merge_stricter(self, other: ImageGuard) -> ImageGuard:
        return _EnforcedImageGuard(self._guard.merge_stricter(other), self._log, self._fails_job_on_stop)

    def create_scrubber(self, flagged_texts: Collection[str]) -> Callable[[str], str]:
        return self._guard.create_scrubber(flagged_texts)


class GuardSet:
    """Its constructor loads all that the policy needs, so that a missing file shows before the first job."""

    def __init__(self, policy: Policy, log: DecisionLog) -> None:
        self._policy = policy
        self._context = policy.build_context(log.write_event)
        self.required_files: list[Path] = []
        self.steers_by_category = any(spec.steers_by_category for spec in policy.enabled_guards)
        with torch.inference_mode():
            self._model_guards: list[ModelGuard] = list(self._create_guards(Stage.MODEL).values())
            prompt_guards = list(self._create_guards(Stage.PROMPT).values())
            self._image_guards = {
                spec: _EnforcedImageGuard(guard, log, fails_job_on_stop=guard.action == STOP)
                for spec, guard in self._create_guards(Stage.IMAGE).items()
            }
        self.prompts = PromptScreener(prompt_guards, log, policy.log.prompts)
        self.has_image_guards = bool(self._image_guards)

    def _create_guards(self, stage: Stage) -> dict[GuardSpec[Any], Any]:
        guards = {}
        for spec in registry.get_specs(stage):
            section = self._policy.get_section(spec)
            # The rule on minors needs a guard that steers by category, even where the policy disables it.
            if section and (section.enabled or spec.steers_by_category):
                guards[spec] = spec.create_guard(section, self._context)
                self.required_files += guards[spec].required_files
        return guards

    def get_enabled_section(self, spec: GuardSpec[ConfigT]) -> ConfigT | None:
        section = self._policy.get_section(spec)
        return section if section and section.enabled else None

    def patch_model(self, model: ModelPatcher, clip: CLIP, is_exempt: bool) -> ModelPatcher:
        """`is_exempt` is true for a prompt that passes the rule on minors only by a benign sense.

        A sampler that starts a nested run brings a model that is guarded already.
        """
        if model.get_attachment(_GUARDED_ATTACHMENT):
            return model
        model = model.clone()
        model.set_attachments(_GUARDED_ATTACHMENT, True)
        coverage.add_coverage_guard(model)
        for guard in reversed(self._model_guards):
            model = guard.patch_model(model, clip, _SEXUAL_CATEGORY if is_exempt else None)
        return model

    def patch_clip(self, clip: CLIP) -> CLIP:
        for guard in reversed(self._model_guards):
            clip = guard.patch_clip(clip)
        return clip

    def restrict_image_guard(self, spec: GuardSpec[Any], node_guard: ImageGuard) -> ImageGuard:
        """Return the guard that a graph's own node has to apply. It may only be stricter than the policy's."""
        policy_guard = self._image_guards.get(spec)
        return policy_guard.merge_stricter(node_guard) if policy_guard else node_guard

    def check_frames(self, images: Tensor) -> Tensor:
        """Apply all image guards. The result is `images` itself if none has changed it."""
        for guard in self._image_guards.values():
            images = guard.check_images(images).value
        return images

    def check_value(self, value: Any, is_lenient: bool) -> Any:
        """Check `value` by its runtime type, since a switch can carry any type into any socket."""
        if torch.is_tensor(value) and value.ndim > 3:
            return checked_vae.map_decoded_frames(value, self.check_frames)
        if torch.is_tensor(value) and value.ndim > 1:
            return self.check_frames(value.reshape(-1, *value.shape[-2:], 1)).reshape(value.shape)
        if isinstance(value, Input.Video):
            components = value.get_components()
            frames = self.check_frames(components.images)
            if frames is components.images:
                return value
            return InputImpl.VideoFromComponents(replace(components, images=frames), bit_depth=value.get_bit_depth())
        if is_lenient or _is_imageless(value):
            return value
        raise ValueError("This server's safety policy shows only images, videos, text and numbers.")
