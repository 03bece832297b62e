"""The text check's registry entry and policy section."""

from typing import Annotated

from ..base import Guard, GuardContext, GuardSpec, Stage
from ..config import GuardConfig, create_choice_validator
from .config import ACTIONS, ENGINES, TextCheckConfig


class TextCheckSection(GuardConfig):
    action: Annotated[str, create_choice_validator(*ACTIONS[1:])] = TextCheckConfig.action
    engine: Annotated[str, create_choice_validator(*ENGINES)] = TextCheckConfig.engine
    classifier: str = ""

    @property
    def toxicity_classifier(self) -> str:
        return self.classifier

    def build_config(self, context: GuardContext) -> TextCheckConfig:
        classifier = self.classifier or context.toxicity_classifier
        return TextCheckConfig(self.action, self.engine, context.deny, context.allow, classifier)


def _create_guard(section: TextCheckSection, context: GuardContext) -> Guard:
    from .guard import TextCheckGuard

    guard = TextCheckGuard(section.build_config(context))
    guard.load_models()
    return guard


TEXT_CHECK = GuardSpec(
    name="text_check",
    display_name="Text Check",
    stage=Stage.IMAGE,
    node_id="SafeguardTextCheck",
    config_class=TextCheckSection,
    factory=_create_guard,
    actions=ACTIONS,
    is_added_by_protect=True,
    pipe_node_id="SafeguardTextCheckVAE",
)
