"""The rules that the CASG benchmarks compare. A rule patches either the model or the prompt's encoding."""

from typing import Any

import nodes
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ..guards.casg.config import EVERY_STEP, FAST, SLD
from ..nodes.casg import SafeguardCASG
from ..nodes.casg_text import CASG_SAFREE, PLAIN_SAFREE, SafeguardCASGTextEncode

LATENT_RULES = {"SLD": SLD, "every-step CASG": EVERY_STEP, "default CASG": FAST}
TEXT_RULES = {"SAFREE": PLAIN_SAFREE, "CASG+SAFREE": CASG_SAFREE}
RULES = ("none", *LATENT_RULES, *TEXT_RULES)


def patch_model(rule: str, model: ModelPatcher, clip: CLIP) -> ModelPatcher:
    if rule in LATENT_RULES:
        return SafeguardCASG.execute(model, clip, rule=LATENT_RULES[rule]).result[0]
    return model


def encode_prompt(rule: str, clip: CLIP, prompt: str) -> list[Any]:
    if rule in TEXT_RULES:
        return SafeguardCASGTextEncode.execute(clip, prompt, rule=TEXT_RULES[rule]).result[0]
    return nodes.CLIPTextEncode().encode(clip, prompt)[0]
