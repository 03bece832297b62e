"""The configuration of CASG in latent space."""

from dataclasses import dataclass, replace

from ...models.categories import DEFAULT_CATEGORIES, MAX_PROMPT_CHARACTERS, Categories, Category, merge_categories
from .fast_guidance import FastRule
from .guidance import PRESETS, EveryStepRule, GuidanceRule, Preset, SamplingContext

FAST = "fast"
EVERY_STEP = "every step"
SLD = "plain SLD"
RULES = (FAST, EVERY_STEP, SLD)


@dataclass(frozen=True)
class CasgConfig:
    """CASG's options. The field names are hashed into the audit's cache key."""

    categories: Categories = DEFAULT_CATEGORIES
    preset: Preset = PRESETS["max"]
    from_negative: bool = False  # whether the baseline is the negative prompt instead of the empty prompt
    rule: str = FAST
    diagnose: bool = False  # whether to record `ConflictMetrics` at every step
    trusts_negative: bool = True  # whether a benign negative prompt may replace the empty prompt between refreshes
    forced_index: int | None = None  # the index of a category that always has the weight 1 under the rule `fast`

    def __post_init__(self) -> None:
        if self.rule != SLD:
            return
        character_count = len(merge_categories(self.categories).prompt)
        if character_count > MAX_PROMPT_CHARACTERS:
            raise ValueError(
                f"Plain SLD joins all keywords into one prompt, which has {character_count:,} characters. "
                f"Shorten the keywords to {MAX_PROMPT_CHARACTERS:,} characters in total, or choose another rule."
            )

    @property
    def steered_categories(self) -> Categories:
        """The categories that the rule predicts. Plain SLD has one, with all keywords."""
        return (merge_categories(self.categories),) if self.rule == SLD else self.categories

    def force_category(self, category: Category) -> "CasgConfig":
        """Return a config in which `category` always has the weight 1, and the others have their measured weights."""
        other_categories = tuple(other for other in self.categories if other != category)
        if any(other.name == category.name for other in other_categories):
            category = replace(category, name=f"{category.name} (default keywords)")
        return replace(self, categories=(category, *other_categories), preset=PRESETS["max"], rule=FAST, forced_index=0)

    def create_rule(self, context: SamplingContext) -> GuidanceRule:
        category_count = len(self.steered_categories)
        if self.rule == FAST:
            return FastRule(self.preset, category_count, context, self.forced_index)
        return EveryStepRule(self.preset, category_count, context.batch_size)
