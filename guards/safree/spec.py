"""The registry entry of CASG in text space. It has no policy section, since it replaces the prompt's encoder node."""

from ..base import GuardSpec, Stage
from ..config import GuardConfig

SAFREE: GuardSpec[GuardConfig] = GuardSpec(
    name="safree", display_name="CASG Text Encode", stage=Stage.PROMPT, node_id="SafeguardCASGTextEncode"
)
