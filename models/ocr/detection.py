"""Detects the regions of an image that may contain text.

A detector predicts each line's text kernel, a shrunk version of its area, which is then expanded to the whole line.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from .engine import OcrEngine, require_finite
from .line_crops import crop_line, resize_images, stretch_contrast
from .region import Points, TextRegion, enclose_points

# A detector misses text that is very large or very small in its input, so it runs on an image pyramid.
COARSEST_RESOLUTION = 320
MIN_FINEST_RESOLUTION = 640
FINEST_SCALE = 0.625
MAX_PYRAMID_RATIO = 4
# In a larger tile, PP-OCR misses a small, isolated word.
MAX_TILE_SIZE = 704
TILE_OVERLAP = 64
PANEL_CROP_HEIGHT = 128
MIN_KERNEL_PIXELS = 8
MIN_PEAK_PROBABILITY = 0.3
HIGH_PROBABILITY = 0.7
# Below this aspect ratio, a text kernel's principal axis does not indicate the reading direction.
MIN_DIRECTIONAL_ASPECT_RATIO = 1.5


def _get_pyramid_resolutions(image_resolution: int) -> list[int]:
    """Return the longer side of each pyramid level in pixels, in ascending order."""
    finest_resolution = max(image_resolution * FINEST_SCALE, MIN_FINEST_RESOLUTION)
    step_count = math.ceil(math.log(finest_resolution / COARSEST_RESOLUTION, MAX_PYRAMID_RATIO))
    return np.geomspace(COARSEST_RESOLUTION, finest_resolution, step_count + 1).round().astype(int).tolist()


def _get_tile_slices(length: int) -> list[slice]:
    """Return overlapping slices of equal size that cover `length` pixels."""
    tile_count = max(math.ceil((length - TILE_OVERLAP) / (MAX_TILE_SIZE - TILE_OVERLAP)), 1)
    tile_size = min(math.ceil((length + (tile_count - 1) * TILE_OVERLAP) / tile_count / 32) * 32, length)
    starts = np.linspace(0, length - tile_size, tile_count).round().astype(int)
    return [slice(start, start + tile_size) for start in starts]


def _compute_kernel_map(engine: OcrEngine, images: Tensor, check_interrupt: Callable[[], None]) -> NDArray[np.float32]:
    """Return the (h, w) text kernel probabilities of (1, 3, h, w) `images`.

    The tiles are merged before regions are extracted, so that no word is split at a tile boundary.
    """
    kernel_map = torch.zeros(images.shape[2:], device=engine.parameter_device)
    for rows, columns in product(*map(_get_tile_slices, images.shape[2:])):
        tile = images[..., rows, columns]
        height, width = tile.shape[2:]
        if height % 32 or width % 32:
            tile = functional.pad(tile.float(), (0, -width % 32, 0, -height % 32), mode="replicate")
        probabilities = engine.predict_kernels(tile)[0, :height, :width]
        kernel_map[rows, columns] = torch.maximum(kernel_map[rows, columns], probabilities)
        check_interrupt()
    return require_finite(kernel_map.cpu().numpy())


def _extract_kernels(kernel_map: NDArray[np.float32], threshold: float) -> Iterator[Points]:
    """Yield the pixel centers of each connected component of `kernel_map > threshold`."""
    labels, _ = ndimage.label(kernel_map > threshold, np.ones((3, 3)))
    for label, window in enumerate(ndimage.find_objects(labels), start=1):
        component = np.where(labels[window] == label, kernel_map[window], 0)
        rows, columns = np.nonzero(component)
        if len(rows) >= MIN_KERNEL_PIXELS and component.max() >= MIN_PEAK_PROBABILITY:
            origin = complex(window[1].start, window[0].start)
            yield origin + columns + 0.5 + 1j * (rows + 0.5)
            # On a cluttered background, a large component of low probability can enclose a distinct word.
            if 0 < np.count_nonzero(component > HIGH_PROBABILITY) < len(rows) / 3:
                for text_kernel in _extract_kernels(component, HIGH_PROBABILITY):
                    yield origin + text_kernel


def _expand_kernel(text_kernel: Points, unclip_ratio: float, scale: float) -> TextRegion:
    """Return the region of the line that contains `text_kernel`, with its coordinates multiplied by `scale`."""
    # The principal axis, pointing right, or down if it is nearly vertical.
    angle = np.angle(((text_kernel - text_kernel.mean()) ** 2).sum()) / 2
    region = enclose_points(text_kernel, np.exp(1j * (angle + np.pi if angle < -1.3 else angle)))
    upright = enclose_points(text_kernel, 1)
    is_compact = region.length < MIN_DIRECTIONAL_ASPECT_RATIO * region.height
    if is_compact or upright.length * upright.height < region.length * region.height:
        region = upright.swap_axes() if upright.height > MIN_DIRECTIONAL_ASPECT_RATIO * upright.length else upright
    length = region.length + 2
    height = region.height + 2
    margin = unclip_ratio * length * height / (length + height)
    return TextRegion(region.center * scale, region.direction, (length + margin) * scale, (height + margin) * scale)


def detect_regions_in_panel(
    engine: OcrEngine, image: Tensor, panel: TextRegion, check_interrupt: Callable[[], None]
) -> list[TextRegion]:
    """Return the lines inside `panel`, a detection that may be a whole signboard.

    On a crop without the board's surroundings, the detector responds to the lines instead of the board.
    """
    interior = TextRegion(panel.center, panel.direction, panel.length, panel.height).add_margins(-0.08, -0.08)
    width = PANEL_CROP_HEIGHT * min(max(round(interior.length / interior.height), 1), 4)
    height = max(round(width * interior.height / interior.length), 8)
    scale = interior.length / width
    panel_crop = stretch_contrast(crop_line(image, interior, height, width))
    regions = []
    for text_kernel in _extract_kernels(_compute_kernel_map(engine, panel_crop[None], check_interrupt), 0.4):
        region = _expand_kernel(text_kernel - complex(width, height) / 2, engine.unclip_ratio, scale)
        if region.height > interior.height / 5:
            center = interior.center + region.center * interior.direction
            regions.append(replace(region, center=center, direction=region.direction * interior.direction))
    return regions


def detect_regions(engine: OcrEngine, image: Tensor, check_interrupt: Callable[[], None]) -> list[TextRegion]:
    """Return the regions detected at every pyramid level of a (3, h, w) `image`, finest level first."""
    regions = []
    image_resolution = max(image.shape[1:])
    level = image[None]
    for resolution in reversed(_get_pyramid_resolutions(image_resolution)):
        height, width = (max(round(length * resolution / image_resolution), 1) for length in image.shape[1:])
        level = resize_images(level, height, width)
        kernel_map = _compute_kernel_map(engine, level, check_interrupt)
        for text_kernel in _extract_kernels(kernel_map, engine.kernel_threshold):
            regions.append(_expand_kernel(text_kernel, engine.unclip_ratio, image_resolution / resolution))
    return regions
