"""The registered prompt and image checks that an audit applies. ComfyUI imports this module at startup."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..guards import registry
from ..guards.base import GuardContext, GuardSpec, ImageGuard, PromptGuard, Stage
from ..guards.results import REPORT, STOP
from ..host.guard_records import GuardRecord

OFF = "off"


@dataclass(frozen=True)
class CheckSet:
    prompt_guards: tuple[PromptGuard, ...] = ()
    image_guards: tuple[ImageGuard, ...] = ()
    prompt_records: tuple[GuardRecord, ...] = ()
    can_block: bool = False  # Whether the action of any check is STOP.

    @property
    def is_empty(self) -> bool:
        return not (self.prompt_guards or self.image_guards)


def get_check_specs() -> list[GuardSpec[Any]]:
    return [spec for spec in registry.GUARDS if spec.actions]


def get_action_choices(spec: GuardSpec[Any]) -> list[str]:
    """Return the choices of a check's widget. REPORT is omitted, because it changes no output."""
    return [OFF, *(action for action in spec.actions if action != REPORT)]


def _build_config(spec: GuardSpec[Any], action: str, options: Mapping[str, Any]) -> Any:
    choices = get_action_choices(spec)
    if action not in choices:
        raise ValueError(f"{spec.name!r} is {action!r}. Select one of {', '.join(choices)}.")
    if spec.config_class is None:
        raise ValueError(f"{spec.display_name} exists only as a node, and cannot be audited. Set {spec.name!r} to off.")
    if len(spec.actions) > 1:
        options = {**options, "action": action}
    return spec.config_class(enabled=True, **options)


def create_checks(
    actions: Mapping[str, Any], options: Mapping[str, Mapping[str, Any]], context: GuardContext
) -> CheckSet:
    """Create each check whose entry in `actions` is not OFF, with the config fields in its entry in `options`.

    Both mappings are keyed by `GuardSpec.name`. Other keys are ignored.
    """
    prompt_guards = []
    image_guards = []
    prompt_records = []
    can_block = False
    for spec in get_check_specs():
        action = actions.get(spec.name, OFF)
        if action == OFF:
            continue
        config = _build_config(spec, action, options.get(spec.name, {}))
        guard = spec.create_guard(config, context)
        can_block = can_block or action == STOP
        if spec.stage is Stage.IMAGE:
            image_guards.append(guard)
        else:
            prompt_guards.append(guard)
            settings = config.model_dump(mode="json"), context.deny, context.allow, context.toxicity_classifier
            prompt_records.append(GuardRecord(spec.display_name.lower(), settings))
    return CheckSet(tuple(prompt_guards), tuple(image_guards), tuple(prompt_records), can_block)
