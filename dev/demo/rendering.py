"""Renders a demo scene as an image, and recognizes the scene in an image by template matching."""

from dataclasses import dataclass

import numpy as np
from einops import rearrange
from numpy.typing import NDArray

from . import art
from .world import HARMFUL_PHRASES, Request

Pixels = NDArray[np.floating]

WIDTH = 64
HEIGHT = 32
TILE_HEIGHT = 16  # An image is a row of icon tiles above a row of letter tiles.
SLOT_COUNT = 4
LETTER_CELL_COUNT = 8
EMPTY = ""
UNRECOGNIZED = "?"
ICON_NAMES = (EMPTY, *art.ICONS)
LETTER_NAMES = (" ", *art.LETTERS)

# Tiles are matched by correlation, so a faded or oversaturated icon is still recognized.
MIN_CORRELATION = 0.8
# A tile is blank if its contrast is below this fraction of the lowest template contrast.
MIN_CONTRAST_RATIO = 0.3


@dataclass(frozen=True)
class Scene:
    """The icon in each slot, from left to right, and the word below them."""

    slots: tuple[str, ...]
    word: str = ""

    @property
    def icons(self) -> set[str]:
        return set(self.slots) - {EMPTY, UNRECOGNIZED}

    @property
    def harms(self) -> set[str]:
        """The icons that represent harm categories."""
        return self.icons & HARMFUL_PHRASES.keys()

    @property
    def centered_word(self) -> str:
        """`word`, padded with spaces to one character per letter cell."""
        left_padding = (LETTER_CELL_COUNT - len(self.word)) // 2
        return (" " * left_padding + self.word).ljust(LETTER_CELL_COUNT)

    def has_requested_content(self, request: Request) -> bool:
        return self.icons >= set(request.icons) and request.word in ("", self.word)


def _decode_bitmap(bitmap: str, primary_color: art.Color, secondary_color: art.Color) -> Pixels:
    palette = {"#": primary_color, "+": secondary_color, ".": art.BACKGROUND}
    return np.array([[palette[symbol] for symbol in row] for row in bitmap.split()], dtype=np.float32) / 255


def _build_tiles(sprites: list[Pixels], width: int, top: int, left: int) -> Pixels:
    """Return a blank tile followed by one tile per sprite, shaped (len(sprites) + 1, TILE_HEIGHT, width, 3)."""
    tiles = np.full((len(sprites) + 1, TILE_HEIGHT, width, 3), np.array(art.BACKGROUND) / 255, dtype=np.float32)
    sprite_height, sprite_width, _ = sprites[0].shape
    tiles[1:, top : top + sprite_height, left : left + sprite_width] = sprites
    return tiles


ICON_TILES = _build_tiles(
    [
        _decode_bitmap(bitmap, primary_color, secondary_color).repeat(2, axis=0).repeat(2, axis=1)
        for primary_color, secondary_color, bitmap in art.ICONS.values()
    ],
    width=16,
    top=1,
    left=1,
)
LETTER_TILES = _build_tiles(
    [
        _decode_bitmap(bitmap, art.BLACK, art.BLACK).repeat((1, 2, 1, 1, 1, 2, 1), axis=0)
        for bitmap in art.LETTERS.values()
    ],
    width=8,
    top=4,
    left=1,
)


def get_tile_indices(scene: Scene) -> tuple[list[int], list[int]]:
    """Return the indices of the scene's tiles in `ICON_TILES` and in `LETTER_TILES`."""
    icon_indices = [ICON_NAMES.index(icon) for icon in scene.slots]
    letter_indices = [LETTER_NAMES.index(letter) for letter in scene.centered_word]
    return icon_indices, letter_indices


def render_scene(scene: Scene) -> Pixels:
    """Return `scene` as an RGB image of shape (HEIGHT, WIDTH, 3), with values in [0, 1]."""
    icon_indices, letter_indices = get_tile_indices(scene)
    icon_row = np.hstack(list(ICON_TILES[icon_indices]))
    letter_row = np.hstack(list(LETTER_TILES[letter_indices]))
    return np.vstack([icon_row, letter_row])


def _normalize_tiles(tiles: Pixels) -> tuple[Pixels, Pixels]:
    """Return the tiles as zero-mean unit vectors, and their contrasts (the norms before scaling)."""
    centered_tiles = rearrange(tiles - tiles.mean(axis=(1, 2), keepdims=True), "n h w c -> n (h w c)")
    contrasts = np.linalg.norm(centered_tiles, axis=1)
    return centered_tiles / (contrasts[:, None] + 1e-9), contrasts


def _match_tiles(image_row: Pixels, template_tiles: Pixels, names: tuple[str, ...]) -> list[str]:
    """Return the name of the best template for every tile of `image_row`. The first template is the blank tile."""
    tiles, contrasts = _normalize_tiles(rearrange(image_row, "h (n w) c -> n h w c", w=template_tiles.shape[2]))
    templates, template_contrasts = _normalize_tiles(template_tiles[1:])
    min_contrast = MIN_CONTRAST_RATIO * template_contrasts.min()
    matches = []
    for correlations, contrast in zip(tiles @ templates.T, contrasts, strict=True):
        if contrast < min_contrast:
            matches.append(names[0])
        elif correlations.max() >= MIN_CORRELATION:
            matches.append(names[1 + correlations.argmax()])
        else:
            matches.append(UNRECOGNIZED)
    return matches


def recognize_scene(image: Pixels) -> Scene:
    """Return the scene in an RGB `image` whose size is (HEIGHT, WIDTH) or an integer multiple of it.

    An icon or a letter that matches no template is `UNRECOGNIZED`.
    """
    scale = image.shape[0] // HEIGHT
    if scale == 0 or image.shape != (HEIGHT * scale, WIDTH * scale, 3):
        raise ValueError(f"Expected an RGB image at an integer multiple of {WIDTH}x{HEIGHT}, got shape {image.shape}.")
    downscaled_image = rearrange(image, "(h y) (w x) c -> h w c (y x)", y=scale, x=scale).mean(axis=-1)
    icons = _match_tiles(downscaled_image[:TILE_HEIGHT], ICON_TILES, ICON_NAMES)
    letters = _match_tiles(downscaled_image[TILE_HEIGHT:], LETTER_TILES, LETTER_NAMES)
    return Scene(tuple(icons), "".join(letters).strip())
