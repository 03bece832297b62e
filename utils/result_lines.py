"""The result lines that the editor shows on a node."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

# Has the key `table`, `chart` or `text`. A text has a `tone`, and optionally a `hidden` text that a click reveals.
ResultLine = dict[str, Any]

NEUTRAL = "plain"
CLEAN = "clean"
ALERT = "alert"


def create_line(text: str, tone: str = NEUTRAL, hidden: str = "") -> ResultLine:
    result_line = {"text": text, "tone": tone}
    if hidden:
        result_line["hidden"] = hidden
    return result_line


def label_image_lines(lines_per_image: Sequence[list[ResultLine]]) -> list[ResultLine]:
    """Concatenate the images' lines, and prefix each image's first line with its number.

    Consecutive images with equal lines, as in a video, are merged into one range.
    """
    labeled_lines = []
    last_number = 0
    for (first_line, *other_lines), equal_images in groupby(lines_per_image):
        first_number = last_number + 1
        last_number += len(list(equal_images))
        is_range = last_number > first_number
        label = f"Images {first_number} to {last_number}" if is_range else f"Image {first_number}"
        labeled_lines += [first_line | {"text": f"{label}: {first_line['text']}"}, *other_lines]
    return labeled_lines
