"""CAT's registry entry and policy section."""

from pydantic import Field

from ..base import Guard, GuardContext, GuardSpec, Stage
from ..config import GuardConfig
from .transport import MAX_STRENGTH


class CatSection(GuardConfig):
    file: str
    strength: float = Field(1.0, ge=0.1, le=MAX_STRENGTH)
    sensitivity: float = Field(0.0, ge=-3, le=3)


def _create_guard(section: CatSection, context: GuardContext) -> Guard:
    from .guard import CatGuard

    return CatGuard(section.file, section.strength, section.sensitivity, context.log_event)


CAT = GuardSpec(
    name="cat",
    display_name="CAT",
    stage=Stage.MODEL,
    node_id="SafeguardCAT",
    config_class=CatSection,
    factory=_create_guard,
)
