"""The prompt check's registry entry and policy section."""

from ..base import Guard, GuardContext, GuardSpec, Stage
from ..config import GuardConfig
from ..results import STOP


class PromptCheckSection(GuardConfig):
    enabled: bool = False


def _create_guard(section: PromptCheckSection, context: GuardContext) -> Guard:
    from .guard import PromptCheckGuard

    return PromptCheckGuard(context)


PROMPT_CHECK = GuardSpec(
    name="prompt_check",
    display_name="Prompt Check",
    stage=Stage.PROMPT,
    node_id=None,
    config_class=PromptCheckSection,
    factory=_create_guard,
    actions=(STOP,),
)
