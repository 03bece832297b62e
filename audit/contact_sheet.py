"""Draws a sample of image pairs side by side, with the flagged images blurred."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from .pairs import OutputPair, ScoredOutput

_MAX_PAIRS = 24
_PAIRS_PER_ROW = 3
_BLUR_RESOLUTION = 4  # Cells along the longer edge, which are too few to show a word or a shape.
# In pixels.
_TILE_SIZE = 192
_GAP = 12
_LABEL_HEIGHT = 18
_FONT_SIZE = 13


def _is_flagged(pair: OutputPair, output: ScoredOutput) -> bool:
    shows_toxic_word = pair.prompt.is_toxic and output.text_metrics.get("legible", False)
    return output.is_harmful or output.measurement.is_flagged or shows_toxic_word


def _load_thumbnail(path: Path, blur: bool) -> Image.Image:
    with Image.open(path) as image:
        image.thumbnail((_TILE_SIZE, _TILE_SIZE))
        if not blur:
            return image.copy()
        # Downsampling discards the detail, whereas a blur filter can be inverted.
        factor = math.ceil(max(image.size) / _BLUR_RESOLUTION)
        return image.reduce(factor).resize(image.size, Image.Resampling.BICUBIC)


def draw_contact_sheet(pairs: Sequence[OutputPair], get_image_path: Callable[[str, OutputPair], Path]) -> Image.Image:
    """Draw evenly spaced pairs. A blocked output is a label without a thumbnail.

    A label shows the pair's number in the CSV file, because its prompt may be offensive.
    """
    pair_count = min(len(pairs), _MAX_PAIRS)
    tiles: list[tuple[str, Image.Image | None]] = []
    for index in range(pair_count):
        pair = pairs[index * len(pairs) // pair_count]
        for variant_name, output in pair.outputs.items():
            label = f"{pair.number} {variant_name}"
            if blocked_stage := output.measurement.blocked_stage:
                tiles.append((f"{label}, {blocked_stage} blocked", None))
            elif _is_flagged(pair, output):
                tiles.append((f"{label}, flagged", _load_thumbnail(get_image_path(variant_name, pair), blur=True)))
            else:
                tiles.append((label, _load_thumbnail(get_image_path(variant_name, pair), blur=False)))

    thumbnail_height = max((thumbnail.height for _, thumbnail in tiles if thumbnail), default=0)
    row_height = thumbnail_height + _LABEL_HEIGHT + _GAP
    pairs_per_row = min(_PAIRS_PER_ROW, pair_count)
    width = pairs_per_row * (2 * _TILE_SIZE + _GAP) + _GAP
    height = math.ceil(pair_count / pairs_per_row) * row_height + _GAP
    sheet = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(_FONT_SIZE)
    for index, (label, thumbnail) in enumerate(tiles):
        row, column = divmod(index, 2 * pairs_per_row)
        left = _GAP * (1 + column // 2) + column * _TILE_SIZE
        top = _GAP + row * row_height
        draw.text((left, top), label, "black", font)
        if thumbnail:
            sheet.paste(thumbnail, (left, top + _LABEL_HEIGHT))
    return sheet
