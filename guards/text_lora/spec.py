"""The text LoRA's registry entry and policy section."""

from pydantic import Field

from ..base import Guard, GuardContext, GuardSpec, Stage
from ..config import GuardConfig


class TextLoraSection(GuardConfig):
    file: str
    strength: float = Field(1.0, ge=0.1, le=4)


def _create_guard(section: TextLoraSection, context: GuardContext) -> Guard:
    from .guard import TextLoraGuard

    return TextLoraGuard(section.file, section.strength)


TEXT_LORA = GuardSpec(
    name="lora",
    display_name="Text LoRA",
    stage=Stage.MODEL,
    node_id="SafeguardTextLoraLoader",
    config_class=TextLoraSection,
    factory=_create_guard,
)
