"""Converts an image to the uint8 RGB views that the OCR reads: one, or several if its alpha channel varies."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Conversions run on chunks of about this many pixels, which bounds the size of their float temporaries.
CHUNK_PIXEL_COUNT = 1 << 18


def _composite_over_gray(color: Tensor, alpha: Tensor, gray_level: int, chunk_rows: int) -> Tensor:
    """Blend (h, w, c) uint8 `color` over a background of `gray_level`, `chunk_rows` rows at a time."""
    result = torch.empty(color.shape, dtype=torch.uint8)
    chunks = zip(result.split(chunk_rows), color.split(chunk_rows), alpha.split(chunk_rows), strict=True)
    for target, source, opacity in chunks:
        target.copy_((source.float() - gray_level).mul_(opacity / 255).add_(gray_level + 0.5))
    return result


def _select_distinct_planes(planes: Sequence[Tensor]) -> list[Tensor]:
    """Drop each (h, w, c) plane that has a single color or equals a preceding one."""
    distinct_planes: list[Tensor] = []
    for plane in planes:
        if (plane != plane[0, 0]).any() and not any((plane == other).all() for other in distinct_planes):
            distinct_planes.append(plane)
    return distinct_planes


def build_views(image: Tensor) -> list[Tensor]:
    """Return an (h, w, c) `image` in [0, 1] as (3, h, w) uint8 views.

    They are its color channels and, if its alpha channel varies, that channel and the composites on black and white.
    """
    pixels = torch.empty(image.shape, dtype=torch.uint8)
    chunk_rows = max(CHUNK_PIXEL_COUNT // image.shape[1], 1)
    for target, source in zip(pixels.split(chunk_rows), image.split(chunk_rows), strict=True):
        target.copy_((source.float() * 255).add_(0.5).clamp_(0, 255))
    color_channel_count = 3 if image.shape[-1] > 2 else 1
    color = pixels[..., :color_channel_count]
    alpha = pixels[..., color_channel_count:]
    min_alpha, max_alpha = (int(alpha.min()), int(alpha.max())) if alpha.numel() else (255, 255)
    planes = [color]
    if min_alpha != max_alpha:
        # Stretched, because an image editor can recover text that is one level from opaque.
        planes.append(((alpha - min_alpha) * (255 / (max_alpha - min_alpha))).byte())
        # Text can be split between the channels, so that only a viewer's composite shows all of it.
        planes += [_composite_over_gray(color, alpha, gray_level, chunk_rows) for gray_level in (0, 255)]
        planes = _select_distinct_planes(planes)
    return [plane.expand(-1, -1, 3).contiguous().permute(2, 0, 1) for plane in planes]
