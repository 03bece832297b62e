"""Installs all hooks that a policy needs."""

from typing import TYPE_CHECKING

import comfy.cli_args

from ..enforcer import Enforcer
from . import events, expansions, images, inputs, samplers, text_encoders

if TYPE_CHECKING:
    from server import PromptServer


def install_hooks(server: "PromptServer", enforcer: Enforcer) -> None:
    expansions.install_hooks(server, enforcer)
    inputs.install_hooks(server, enforcer)
    text_encoders.install_hooks(server, enforcer.guards, enforcer.execution)
    samplers.install_hooks(server, enforcer)
    events.install_hooks(server, enforcer)
    if enforcer.guards.has_image_guards:
        images.install_hooks(server, enforcer)
    if not enforcer.policy.keep_metadata:
        comfy.cli_args.args.disable_metadata = True  # A saved image would carry its prompt.
