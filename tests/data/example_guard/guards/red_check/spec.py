"""The guard's registry entry and policy section."""

from typing import Annotated

from ..base import Guard, GuardContext, GuardSpec, Stage
from ..config import GuardConfig, create_choice_validator

ACTIONS = ("report", "blank", "stop")


class RedCheckSection(GuardConfig):
    action: Annotated[str, create_choice_validator(*ACTIONS[1:])] = "blank"


def _create_guard(section: RedCheckSection, context: GuardContext) -> Guard:
    from .guard import RedCheckGuard

    return RedCheckGuard(section.action)


RED_CHECK = GuardSpec(
    name="red_check",
    display_name="Red Check",
    stage=Stage.IMAGE,
    node_id="SafeguardRedCheck",
    config_class=RedCheckSection,
    factory=_create_guard,
    actions=ACTIONS,
    is_added_by_protect=True,
)
