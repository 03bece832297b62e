"""Samples a text region from an image as a straight, horizontal line crop."""

import math

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from .region import TextRegion

# The candidate distances between stacked letters, in units of the column's width.
STACKED_PITCHES = np.geomspace(0.55, 1.7, 96)
# Contrast is stretched between these ranges, in gray levels. A smaller range is the noise of a uniform surface.
MIN_FAINT_RANGE = 6
MAX_FAINT_RANGE = 70


def resize_images(images: Tensor, height: int, width: int) -> Tensor:
    return functional.interpolate(images, (height, width), mode="bilinear", antialias=True)


def _rectify_region(image: Tensor, region: TextRegion, height: int, width: int) -> Tensor:
    left, top = np.floor(region.outline.min(0) - 1)
    right, bottom = np.ceil(region.outline.max(0) + 1)
    left = int(np.clip(left, 0, image.shape[2] - 1))
    top = int(np.clip(top, 0, image.shape[1] - 1))
    window = image[None, :, top : max(int(bottom), top + 1), left : max(int(right), left + 1)]
    row_count, column_count = window.shape[2:]
    downscale = region.height / height
    if downscale > 1.3:
        window = resize_images(window, math.ceil(row_count / downscale), math.ceil(column_count / downscale))
    along = (np.arange(width) + 0.5) / width - 0.5
    down = (np.arange(height) + 0.5) / height - 0.5
    points = region.to_image_points(along[None], down[:, None]) - complex(left, top)
    grid = torch.view_as_real(torch.from_numpy(points)).float() * torch.tensor([2 / column_count, 2 / row_count]) - 1
    return functional.grid_sample(window.float(), grid[None], padding_mode="border", align_corners=False)[0]


def _unstack_letters(image: Tensor, region: TextRegion, height: int, width: int) -> Tensor:
    """Arrange a column of upright letters in a row, segmenting it by the dominant period of its contrast profile."""
    sample_count = max(round(24 * region.length / region.height), 2)
    profile = _rectify_region(image, region, 24, sample_count)[:, 3:-3].mean(0).std(0).numpy()
    along = ((np.arange(sample_count) + 0.5) / sample_count - 0.5) * region.length
    spectrum = np.exp(2j * np.pi * along / (STACKED_PITCHES[:, None] * region.height)) @ (profile - profile.mean())
    peak_index = np.abs(spectrum).argmax()
    pitch = STACKED_PITCHES[peak_index] * region.height
    phase = np.angle(spectrum[peak_index]) / (2 * np.pi)
    half_length = region.length / pitch / 2
    first_cell = math.ceil(-half_length - phase)
    last_cell = math.floor(half_length - phase)
    cell_count = max(last_cell - first_cell + 1, 1)
    center = region.center + region.direction * pitch * (phase + (first_cell + last_cell) / 2)
    column = TextRegion(center, region.direction, cell_count * pitch, region.height)
    cells = _rectify_region(image, column, height, cell_count * height)
    return resize_images(rearrange(cells.flip(1), "c x (n y) -> 1 c y (n x)", n=cell_count), height, width)[0]


def crop_line(image: Tensor, region: TextRegion, height: int, width: int) -> Tensor:
    """Return `region` of a (c, h, w) `image` as (c, `height`, `width`) floats in the same value range."""
    if region.is_stacked:
        return _unstack_letters(image, region, height, width)
    return _rectify_region(image, region, height, width)


def stretch_contrast(line_crop: Tensor) -> Tensor:
    """Return `line_crop`, stretched if its center is faint. Its edges may show a sign's background, and are ignored."""
    _, height, width = line_crop.shape
    center_pixels = line_crop[:, height * 3 // 10 : height * 7 // 10, width // 4 : width * 3 // 4].flatten(1)
    minima, maxima = center_pixels.aminmax(dim=1)
    value_range = float((maxima - minima).max())
    if not MIN_FAINT_RANGE < value_range < MAX_FAINT_RANGE:
        return line_crop
    centered = line_crop - ((minima + maxima) / 2)[:, None, None]
    return (centered * (MAX_FAINT_RANGE * 1.5 / value_range) + 128).clamp_(0, 255)
