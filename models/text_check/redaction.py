"""Rasterizes findings into masks, and redacts images."""

import numpy as np
import shapely
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from .findings import Findings


def build_masks(images: Tensor, findings: Findings) -> Tensor:
    """Return (b, h, w) masks for (b, h, w, c) `images`: 1 over the offensive text, and 0 elsewhere."""
    masks = np.zeros(images.shape[:3], dtype=np.float32)
    for image_mask, image_findings in zip(masks, findings, strict=True):
        if not image_findings:
            continue
        canvas = Image.new("1", image_mask.shape[::-1])
        geometries = [finding.mask_geometry.buffer(1, join_style="mitre") for finding in image_findings]
        for polygon in shapely.get_parts(geometries):
            ImageDraw.Draw(canvas).polygon(list(polygon.exterior.coords), fill=1)
        image_mask[:] = np.asarray(canvas)
    return torch.from_numpy(masks).to(images.device)


def redact_images(images: Tensor, flagged: list[bool], masks: Tensor | None) -> Tensor:
    """Return a copy of `images` in which the `flagged` ones are opaque black under `masks`, or entirely if it is None.

    The result contains no information from the redacted pixels.
    """
    channel_count = images.shape[-1]
    opaque_black = images.new_tensor([0, 1] if channel_count == 2 else [0, 0, 0, 1][:channel_count])
    redacted = torch.empty_like(images)
    for index, (image, target) in enumerate(zip(images, redacted, strict=True)):
        if not flagged[index]:
            target.copy_(image)
        elif masks is None:
            target.copy_(opaque_black)
        else:
            torch.where(masks[index, ..., None] > 0, opaque_black, image, out=target)
    return redacted
