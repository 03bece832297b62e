"""The results of the text check, and their JSON form."""

from dataclasses import dataclass
from typing import Any

import shapely
from shapely import Geometry


@dataclass(frozen=True, eq=False)
class TextFinding:
    text: str
    polygon: shapely.Polygon  # The outline of the text.
    mask_geometry: Geometry  # The area that must be redacted to make the text illegible.
    score: float
    category: str
    reason: str

    def to_report_entry(self, height: int, width: int) -> dict[str, Any]:
        """Return the JSON form, with the polygon clipped to an image of `height` x `width` pixels."""
        corners = shapely.get_coordinates(self.polygon)[:-1]
        return {
            "text": self.text,
            "polygon": corners.clip(0, (width, height)).round().astype(int).tolist(),
            "score": round(self.score, 3),
            "category": self.category,
            "reason": self.reason,
        }


Findings = list[list[TextFinding]]  # One list per image of a batch.
