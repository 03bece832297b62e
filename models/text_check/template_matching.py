"""Locates text in another frame by normalized cross-correlation, even where it is blurred or faded."""

from dataclasses import replace

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage, signal
from shapely import Geometry
from torch import Tensor

from ..ocr.line_crops import crop_line
from ..ocr.region import TextRegion

# Lengths are in samples, of which this many span the height of the text.
TEXT_HEIGHT = 16
CONTEXT_MARGIN = 3
SEARCH_RADIUS = 24
NOISE_SIGMA = 0.7
BLUR_SIGMAS = (0, 1, 2, 3.5, 6)
SCALES = (0.87, 1.15)
# The correlation that a change of position or scale must gain. Prevents drift on blurred text.
MIN_GAIN = 0.02
# Added to each sample's variance, so that a flat region does not correlate. About a quarter of an 8-bit level, squared.
VARIANCE_FLOOR = 1e-6


def enclose_geometry(geometry: Geometry) -> TextRegion:
    """Return the smallest rotated rectangle around `geometry`, directed along its longer edge."""
    corners = shapely.get_coordinates(geometry.oriented_envelope)[:4] @ np.array([1, 1j])
    short_edge, long_edge = sorted(np.diff(corners)[:2], key=abs)
    direction = complex(long_edge / abs(long_edge))
    # The sign is arbitrary, and must agree between frames.
    direction *= 1 if direction.real + 0.1 * direction.imag > 0 else -1
    return TextRegion(complex(corners.mean()), direction, abs(long_edge), abs(short_edge))


def _sum_windows(values: NDArray, height: int, width: int) -> NDArray:
    """Return the sum of each `height` x `width` window over the last two axes of (c, h, w) `values`."""
    integral = np.pad(values, ((0, 0), (1, 0), (1, 0))).cumsum(1).cumsum(2)
    return (
        integral[:, height:, width:]
        - integral[:, :-height, width:]
        - integral[:, height:, :-width]
        + integral[:, :-height, :-width]
    )


class Template:
    """The content of `region` in an (h, w, c) image, at several degrees of blur."""

    def __init__(self, image: Tensor, region: TextRegion) -> None:
        self._height = TEXT_HEIGHT + 2 * CONTEXT_MARGIN
        self._width = round(TEXT_HEIGHT * region.length / region.height) + 2 * CONTEXT_MARGIN
        samples = self._sample_search_window(image.float().cpu(), region)
        inner = slice(SEARCH_RADIUS, -SEARCH_RADIUS)
        kernels = np.stack(
            [ndimage.gaussian_filter(samples, (0, sigma, sigma))[:, inner, inner] for sigma in BLUR_SIGMAS]
        )
        # Each row is centered separately, so that a horizon or a board's edge behind the text does not correlate.
        kernels -= kernels.mean(3, keepdims=True)
        self.contrast = float(np.abs(np.diff(kernels[0], axis=2)).mean())
        kernels /= np.sqrt((kernels**2 + VARIANCE_FLOOR).sum((1, 2, 3), keepdims=True))
        self._kernels = kernels[..., ::-1, ::-1]  # Flipped, so that convolution computes correlation.

    def _get_pitch(self, region: TextRegion) -> float:
        """Return the pixels per sample at which the template spans the length of `region`."""
        return region.length / (self._width - 2 * CONTEXT_MARGIN)

    def _sample_search_window(self, image: Tensor, region: TextRegion) -> NDArray:
        height = self._height + 2 * SEARCH_RADIUS
        width = self._width + 2 * SEARCH_RADIUS
        # Scaled by length, which varies less than height between detections of the same text.
        pitch = self._get_pitch(region)
        window = replace(region, length=width * pitch, height=height * pitch)
        samples = crop_line(image.permute(2, 0, 1), window, height, width).clamp(0, 1).double().numpy()
        return ndimage.gaussian_filter(samples, (0, NOISE_SIGMA, NOISE_SIGMA))

    def _match_at_scale(self, image: Tensor, region: TextRegion) -> tuple[TextRegion, float]:
        samples = self._sample_search_window(image, region)
        products = signal.fftconvolve(samples[None], self._kernels, "valid", axes=(2, 3)).sum(1).max(0)
        sums = _sum_windows(samples, 1, self._width)
        squares = _sum_windows(samples**2, 1, self._width)
        row_energies = squares - sums**2 / self._width + VARIANCE_FLOOR * self._width
        correlations = products / np.sqrt(_sum_windows(row_energies, self._height, 1).sum(0))
        max_correlation = float(correlations.max())
        if max_correlation < correlations[SEARCH_RADIUS, SEARCH_RADIUS] + MIN_GAIN:
            return region, max_correlation
        row, column = np.array(np.unravel_index(correlations.argmax(), correlations.shape)) - SEARCH_RADIUS
        shift = complex(column, row) * region.direction * self._get_pitch(region)
        return replace(region, center=region.center + shift), max_correlation

    def find_match(self, image: Tensor, predicted: TextRegion) -> tuple[TextRegion, float]:
        """Return the best match near `predicted` in `image`, and its correlation from -1 to 1."""
        image = image.float().cpu()
        region, correlation = self._match_at_scale(image, predicted)
        if correlation >= 1 - MIN_GAIN:
            return region, correlation
        for scale in SCALES:
            scaled = replace(predicted, length=predicted.length * scale, height=predicted.height * scale)
            scaled, scaled_correlation = self._match_at_scale(image, scaled)
            if scaled_correlation >= correlation + MIN_GAIN:
                region = scaled
                correlation = scaled_correlation
        return region, correlation
