"""Keeps live previews off the websocket. Other packs send them without asking for the preview method."""

import gc
import json
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from PIL import Image
from protocol import BinaryEventTypes
from torch.utils._pytree import tree_map_only

from ...host.workflow.sockets import IMAGE_TYPES, has_sampled_output
from .. import host_patches
from ..enforcer import Enforcer
from ..execution_state import RunningNode
from .images import check_pil_image

if TYPE_CHECKING:
    from server import PromptServer

# Less than the smallest legible image takes in any encoding.
MAX_FOREIGN_EVENT_LENGTH = 512
_HOST_EVENTS = frozenset(
    "status logs feature_flags executing executed progress progress_state execution_start execution_cached "
    "execution_success execution_error execution_interrupted".split()
)
_IMAGE_REFERENCE = re.compile(r"data:(image|video)|\.(png|jpe?g|webp|gif|avif|bmp|tiff?|mp4|webm)\b", re.IGNORECASE)


def _may_hold_image(data: Any) -> bool:
    text = json.dumps(data, default=repr)
    return len(text) > MAX_FOREIGN_EVENT_LENGTH or bool(_IMAGE_REFERENCE.search(text))


def _is_permitted(node: RunningNode, event: Any, data: Any, is_sampling: bool) -> bool:
    if event == BinaryEventTypes.TEXT:
        return b"data:image" not in data
    if not isinstance(event, str):
        # Save Image (Websocket) sends the checked images that it gets as previews.
        spec = node.spec
        is_saver = spec.is_third_party and spec.is_output and spec.has_input_type(*IMAGE_TYPES)
        may_sample = has_sampled_output(spec) and spec.has_input_type("LATENT", "MODEL", *spec.bundle_types)
        return is_saver and not may_sample and not is_sampling
    # The host itself sends a node's results after the node has returned.
    is_imitated = node.id is not None and event in ("executed", "progress")
    return not (is_imitated and _may_hold_image(data))


def install_hooks(server: "PromptServer", enforcer: Enforcer) -> None:
    has_failed_job = False

    def send_sync(send: Callable[..., None], /, event: Any, data: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal has_failed_job
        if event == "execution_start" and has_failed_job:
            # A rejection's traceback holds clones of models. If they outlive the cache, the host sees a leak.
            has_failed_job = False
            gc.collect()
        elif event == "execution_error":
            has_failed_job = True
            data["current_inputs"] = {}  # The history shares this dict, which prints prompts and pixels.
        node = enforcer.execution.get_running_node()
        if not _is_permitted(node, event, data, enforcer.execution.is_sampling):
            return
        if not isinstance(event, str) and enforcer.guards.has_image_guards:
            data = tree_map_only(Image.Image, partial(check_pil_image, enforcer.guards, node), data)
        send(event, data, *args, **kwargs)

    async def send_json(
        send: Callable[..., Awaitable[None]], /, event: Any, data: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Every JSON event ends here, also one that a pack sends without `send_sync`."""
        if event in _HOST_EVENTS or not _may_hold_image(data):
            await send(event, data, *args, **kwargs)

    host_patches.wrap_function(server, "PromptServer.send_sync", send_sync)
    host_patches.wrap_function(server, "PromptServer.send_json", send_json)
