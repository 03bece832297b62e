"""Fits regions to the letter strokes, where a detection contains an arch, two lines or too much background."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from .line_crops import crop_line
from .region import TextRegion

CROP_PIXEL_COUNT = 12_000
STROKE_PIXEL_FRACTION = 0.08
# The search grid over the line's curvature and its angle at the center. The unit of length is half the region's length.
CURVATURES, TILTS = (
    grid.reshape(-1, 1) for grid in np.meshgrid(np.linspace(-1.5, 1.5, 21) + 1e-4, np.linspace(-0.3, 0.3, 5))
)
BIN_COUNT = 48
HEIGHT_FACTOR = 1.5


def _find_stroke_points(image: Tensor, region: TextRegion) -> tuple[NDArray, NDArray]:
    """Return the positions and weights of the strongest edges that cross the reading direction.

    The top and bottom edges of a signboard are parallel to that direction, and are therefore excluded.
    """
    height = max(round((CROP_PIXEL_COUNT * region.height / region.length) ** 0.5), 8)
    width = max(CROP_PIXEL_COUNT // height, 8)
    edges = crop_line(image, region, height, width).diff(dim=2).square().sum(0).numpy()
    # The left and right edges of a signboard span most rows, and letters do not.
    edges = np.maximum(edges - 2 * np.quantile(ndimage.maximum_filter1d(edges, 3), 0.45, axis=0), 0)
    rows, columns = np.nonzero(edges > np.quantile(edges, 1 - STROKE_PIXEL_FRACTION))
    down = ((rows + 0.5) / height - 0.5) * region.height / region.length
    return 2 * ((columns + 1) / width - 0.5 + 1j * down), edges[rows, columns]


def refine_region(image: Tensor, region: TextRegion) -> Iterator[TextRegion]:
    """Yield up to two lines along the arc on which the strokes in `region` are most concentrated."""
    region = TextRegion(region.center, region.direction, region.length, region.height).add_margins(0.15, 0.1)
    points, weights = _find_stroke_points(image, region)
    if len(points) < 20:
        return
    # Polar coordinates about the center of each candidate arc.
    polar = 1 + 1j * CURVATURES * points * np.exp(-1j * TILTS)
    down = (1 - np.abs(polar)) / CURVATURES
    bin_size = 3 * region.height / region.length / BIN_COUNT
    bins = np.floor(down / bin_size + BIN_COUNT / 2).astype(int).clip(-1, BIN_COUNT) + 1
    histograms = np.stack([np.bincount(row, weights, BIN_COUNT + 2)[1:-1] for row in bins])
    profiles = ndimage.gaussian_filter1d(histograms, 1.0, axis=1)
    best_index = np.square(profiles).sum(axis=1).argmax()
    profile = profiles[best_index]
    curvature = CURVATURES[best_index, 0]
    tilt = TILTS[best_index, 0]

    labels, _ = ndimage.label(profile > 0.35 * profile.max())
    peaks = sorted(ndimage.find_objects(labels), key=lambda peak: -profile[peak].sum())
    half_length = region.length / 2
    for (peak,) in peaks[:2]:
        is_in_peak = (bins[best_index] > peak.start) & (bins[best_index] <= peak.stop)
        if profile[peak].sum() < 0.25 * profile.sum() or is_in_peak.sum() < 10:
            continue
        start, end = np.quantile(np.angle(polar[best_index, is_in_peak]) / curvature, [0.005, 0.995])
        radial_offset = ((peak.start + peak.stop) / 2 - BIN_COUNT / 2) * bin_size
        angle = (start + end) / 2 * curvature
        radius = 1 - radial_offset * curvature
        local_center = (radius * np.exp(1j * angle) - 1) / (1j * curvature) * np.exp(1j * tilt)
        arc_angle = (end - start) * curvature
        length = (end - start) * radius * half_length
        height = (peak.stop - peak.start) * bin_size * half_length * HEIGHT_FACTOR
        if length > height * max(0.8, abs(arc_angle)) and abs(arc_angle) < np.pi:
            center = region.center + region.direction * local_center * half_length
            direction = region.direction * np.exp(1j * (tilt + angle))
            refined = TextRegion(center, direction, length, height, arc_angle if abs(arc_angle) > 0.3 else 0.0)
            yield refined.add_margins(0.25, 0)
