"""The geometry of one line of rendered text: a rectangle that may be rotated, curved or mirrored."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from shapely import Geometry, Polygon, make_valid

Points = NDArray[np.complex128]  # x + iy, in pixels


@dataclass(frozen=True)
class TextRegion:
    center: complex
    direction: complex  # The reading direction, as a unit vector.
    length: float
    height: float
    arc_angle: float = 0.0  # Radians from end to end. Positive for an arch, 0 for straight text.
    is_stacked: bool = False  # The letters are upright, one under the other.
    is_mirrored: bool = False  # Reflected across the reading direction: "down" is counterclockwise from `direction`.

    def to_image_points(self, along: NDArray, down: NDArray) -> Points:
        """Return the image coordinates at the fractions `along` of the length and `down` of the height.

        Both range from -0.5 to 0.5.
        """
        if self.arc_angle:
            radius = self.length / self.arc_angle
            offsets = 1j * (radius - (radius - down * self.height) * np.exp(1j * self.arc_angle * along))
        else:
            offsets = along * self.length + 1j * down * self.height
        return self.center + self.direction * (offsets.conjugate() if self.is_mirrored else offsets)

    def to_local_offset(self, point: complex) -> complex:
        """Return the offset of `point` from the center: real along the reading direction, imaginary downward."""
        offset = (point - self.center) / self.direction
        return offset.conjugate() if self.is_mirrored else offset

    @cached_property
    def corners(self) -> Points:
        """The vertices from the top of the first letter: clockwise, or counterclockwise if `is_mirrored`."""
        along = np.linspace(-0.5, 0.5, 9 if self.arc_angle else 2)
        return self.to_image_points(np.r_[along, along[::-1]], np.repeat([-0.5, 0.5], len(along)))

    @cached_property
    def outline(self) -> NDArray[np.float64]:
        """`corners` as an (n, 2) array of x and y."""
        return np.stack([self.corners.real, self.corners.imag], axis=1)

    @cached_property
    def geometry(self) -> Geometry:
        # The inner edge of a thick arch with a small radius intersects itself.
        return make_valid(Polygon(self.outline)) if self.arc_angle else Polygon(self.outline)

    def add_margins(self, end_margin: float, side_margin: float) -> "TextRegion":
        """Return a copy with `end_margin` at both ends and `side_margin` above and below, in units of the height."""
        length = self.length + 2 * end_margin * self.height
        height = self.height * (1 + 2 * side_margin)
        return replace(self, length=length, height=height, arc_angle=self.arc_angle * length / self.length)

    def slice_length(self, start: float, end: float) -> "TextRegion":
        """Return the segment between the fractions `start` and `end` of the length, from 0 to 1."""
        midpoint = (start + end - 1) / 2
        fraction = end - start
        return TextRegion(
            complex(self.to_image_points(np.array(midpoint), np.array(0))),
            self.direction * np.exp(1j * self.arc_angle * (-midpoint if self.is_mirrored else midpoint)),
            self.length * fraction,
            self.height,
            self.arc_angle * fraction,
            is_mirrored=self.is_mirrored,
        )

    def rotate_180(self) -> "TextRegion":
        """Return the same area, read upside down from its other end."""
        return replace(self, direction=-self.direction, arc_angle=-self.arc_angle)

    def toggle_mirroring(self) -> "TextRegion":
        """Return the same area, read from its other end with the same edge on top."""
        return replace(self, direction=-self.direction, is_mirrored=not self.is_mirrored)

    def swap_axes(self) -> "TextRegion":
        """Return the same rectangle with its reading direction rotated by 90 degrees."""
        return TextRegion(self.center, self.direction * 1j, self.height, self.length)


def enclose_points(points: Points, direction: complex) -> TextRegion:
    """Return the smallest straight region along `direction` that contains `points`."""
    local_points = points / direction
    lower = complex(local_points.real.min(), local_points.imag.min())
    upper = complex(local_points.real.max(), local_points.imag.max())
    return TextRegion((lower + upper) / 2 * direction, direction, (upper - lower).real, (upper - lower).imag)
