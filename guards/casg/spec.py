"""CASG's registry entry and policy section."""

from typing import Annotated

from pydantic import Field, ValidationInfo, field_validator

from ...models import categories as harm_categories
from ..base import Guard, GuardContext, GuardSpec, Stage
from ..config import GuardConfig, StringList, create_choice_validator
from .config import FAST, RULES, CasgConfig
from .guidance import PRESETS


def _build_categories(keyword_set: str, keywords_by_name: dict[str, list[str]]) -> harm_categories.Categories:
    lines = (f"{name}: {', '.join(keywords)}" for name, keywords in keywords_by_name.items())
    return harm_categories.build_categories(keyword_set, "\n".join(lines))


class CasgSection(GuardConfig, validate_default=True):
    preset: Annotated[str, create_choice_validator(*PRESETS)] = "max"
    rule: Annotated[str, create_choice_validator(*RULES)] = FAST
    keywords: Annotated[str, create_choice_validator(*harm_categories.KEYWORD_SETS)] = "default"
    categories: dict[str, StringList] = Field(default_factory=dict)

    @field_validator("categories")
    @classmethod
    def _validate_categories(cls, table: dict[str, list[str]], info: ValidationInfo) -> dict[str, list[str]]:
        """Construct the config only for its validation, so that an invalid table fails when the policy is parsed."""
        CasgConfig(_build_categories(info.data.get("keywords", "default"), table), rule=info.data.get("rule", FAST))
        return table

    def build_config(self) -> CasgConfig:
        categories = _build_categories(self.keywords, self.categories)
        # A negative prompt that repeats the positive one would cancel the guidance direction between refreshes.
        return CasgConfig(categories, PRESETS[self.preset], rule=self.rule, trusts_negative=False)


def _create_guard(section: CasgSection, context: GuardContext) -> Guard:
    from .guard import CasgGuard

    return CasgGuard(section.build_config(), section.enabled, context.log_event)


CASG = GuardSpec(
    name="casg",
    display_name="CASG",
    stage=Stage.MODEL,
    node_id="SafeguardCASG",
    config_class=CasgSection,
    factory=_create_guard,
    is_added_by_protect=True,
    pipe_node_id="SafeguardCASGPipe",
    sampler_node_id="SafeguardCASGSampler",
    steers_by_category=True,
)
