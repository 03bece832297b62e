"""Checks the images that a third-party node decodes or writes by itself, where no link leads to an inserted check."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from ...guards import checked_vae
from .. import host_patches
from ..enforcer import Enforcer
from ..execution_state import RunningNode
from ..guard_set import GuardSet

if TYPE_CHECKING:
    from server import PromptServer

_QUANTIZATION_TOLERANCE = 1.01 / 255
_PROBE_STRIDE = 16


def _is_checked_input(node: RunningNode, pixels: Tensor) -> bool:
    """Return whether `pixels` is one of an output node's input images, which the inserted check has read."""

    def find_matches(batch: Tensor, image: Tensor) -> Tensor:
        return (batch.clamp(0, 1) - image.to(batch.device)).abs().flatten(1).amax(1) <= _QUANTIZATION_TOLERANCE

    probe = (..., slice(None, None, _PROBE_STRIDE), slice(None, None, _PROBE_STRIDE), slice(None))
    batches = node.get_input_images() if node.spec.is_output else []
    return any(
        find_matches(batch[index, None], pixels)
        for batch in batches
        if batch.shape[1:] == pixels.shape
        for index in find_matches(batch[probe], pixels[probe]).nonzero().flatten().tolist()
    )


def check_pil_image(guards: GuardSet, node: RunningNode, image: Image.Image) -> Image.Image:
    converted = image.convert("RGBA" if "A" in image.getbands() or "transparency" in image.info else "RGB")
    pixels = pil_to_tensor(converted).movedim(0, -1) / 255
    if _is_checked_input(node, pixels):
        return image
    batch = pixels[None]
    checked = guards.check_frames(batch)
    if checked is batch:
        return image
    return to_pil_image((checked[0].movedim(-1, 0) * 255).round().to(torch.uint8))


def install_hooks(server: "PromptServer", enforcer: Enforcer) -> None:
    guards = enforcer.guards

    def save_image(save: Callable[..., None], image: Image.Image, /, fp: Any, *args: Any, **kwargs: Any) -> None:
        node = enforcer.execution.get_running_node()
        # A pack's patch may write previews inside ComfyUI's own sampler. Those in memory are for a dropped event.
        is_reachable = not isinstance(fp, io.BytesIO) if enforcer.execution.is_sampling else node.spec.is_third_party
        if is_reachable and node.id is not None:
            image = check_pil_image(guards, node, image)
            if frames := kwargs.get("append_images"):
                kwargs["append_images"] = [check_pil_image(guards, node, frame) for frame in frames]
        save(image, fp, *args, **kwargs)

    def decode_latent(decode: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """A video saver may pipe the frames to an encoder."""
        decoded = decode(*args, **kwargs)
        spec = enforcer.execution.get_running_node().spec
        is_published = spec.is_third_party and spec.is_output
        return checked_vae.map_decoded_frames(decoded, guards.check_frames) if is_published else decoded

    host_patches.wrap_function(server, "Image.save", save_image)
    for name in checked_vae.DECODE_METHODS:
        host_patches.wrap_function(server, f"VAE.{name}", decode_latent)
