"""Input overrides for the node types of the other image families. `reduction.reduce_graph` applies them."""

from functools import partial
from typing import Any

from . import media
from .core_overrides import crop_reference_latents

OVERRIDES: dict[str, Any] = {
    "DA3Inference": {"resolution": 140},
    "Painter": {"mask": media.IMAGE_FILENAME},
    "TextEncodeBooguEdit": partial(crop_reference_latents, output_indices=(0, 1)),
    "TextEncodeJoyImageEdit": crop_reference_latents,
}
