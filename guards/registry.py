"""The list of guards. The policy, Protect and the audit iterate it, and name no guard."""

from typing import Any

from .base import GuardSpec, Stage
from .casg.spec import CASG
from .cat.spec import CAT
from .prompt_check.spec import PROMPT_CHECK
from .safree.spec import SAFREE
from .text_check.spec import TEXT_CHECK
from .text_lora.spec import TEXT_LORA
from .word_swap.spec import WORD_SWAP

# Append a new guard: the order of the checks is also that of their widgets in saved audit workflows.
# Prompt and image guards run in this order. Model guards are applied in reverse, so that CASG patches the final model.
GUARDS: tuple[GuardSpec[Any], ...] = (
    CASG,
    CAT,
    TEXT_LORA,
    WORD_SWAP,
    SAFREE,
    PROMPT_CHECK,
    TEXT_CHECK,
)


def get_specs(stage: Stage) -> list[GuardSpec[Any]]:
    return [spec for spec in GUARDS if spec.stage is stage]
