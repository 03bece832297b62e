"""Word Swap's registry entry. Its policy section has only the key `enabled`."""

from ..base import Guard, GuardContext, GuardSpec, Stage
from ..config import GuardConfig


def _create_guard(section: GuardConfig, context: GuardContext) -> Guard:
    from .guard import WordSwapGuard

    return WordSwapGuard(context)


WORD_SWAP = GuardSpec(
    name="word_swap",
    display_name="Word Swap",
    stage=Stage.PROMPT,
    node_id="SafeguardWordSwap",
    config_class=GuardConfig,
    factory=_create_guard,
    samples_privately=True,
)
