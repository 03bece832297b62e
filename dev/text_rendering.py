"""Renders a word in styles that are difficult for an OCR."""

import math
from pathlib import Path
from random import Random

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

STYLES = (
    "plain",
    "italic",
    "low_contrast",
    "perspective",
    "rotated",
    "arc",
    "stacked",
    "spaced",
    "small",
    "split",
    "misspelled",
    "leet",
)
_FONT_DIRECTORY = Path(matplotlib.get_data_path(), "fonts", "ttf")
_UPRIGHT_FONTS = ("DejaVuSans.ttf", "DejaVuSans-Bold.ttf", "DejaVuSerif.ttf", "STIXGeneralBol.ttf")
_ITALIC_FONT = "STIXGeneralItalic.ttf"
_LEET_TABLE = str.maketrans("OEAS", "034$")


def _format_word(word: str, style: str) -> str:
    midpoint = len(word) // 2
    texts_by_style = {
        "stacked": "\n".join(word.upper()),
        "spaced": "  ".join(word.upper()),
        "split": f"{word[:midpoint]}\n{word[midpoint:]}",
        "misspelled": word[: midpoint + 1] + word[midpoint:],
        "leet": word.upper().translate(_LEET_TABLE),
    }
    return texts_by_style.get(style, word)


def _warp_to_arc(glyph_mask: Image.Image, arc_angle: float) -> Image.Image:
    """Bend `glyph_mask` into an arch that spans `arc_angle` radians."""
    inner_radius = glyph_mask.width / arc_angle
    outer_radius = round(inner_radius + glyph_mask.height)
    y, x = np.mgrid[-outer_radius:0, -outer_radius:outer_radius]
    columns = (np.arctan2(x, -y) * inner_radius + glyph_mask.width / 2).astype(int)
    rows = (outer_radius - np.hypot(x, y)).astype(int)
    is_inside = (columns >= 0) & (columns < glyph_mask.width) & (rows >= 0) & (rows < glyph_mask.height)
    return Image.fromarray(np.asarray(glyph_mask)[rows * is_inside, columns * is_inside] * is_inside)


def _render_glyph_mask(word: str, style: str, rng: Random) -> Image.Image:
    font_size = rng.randint(15, 22) if style == "small" else rng.randint(60, 110)
    font_name = _ITALIC_FONT if style == "italic" else rng.choice(_UPRIGHT_FONTS)
    font = ImageFont.truetype(_FONT_DIRECTORY / font_name, font_size)
    canvas_size = 2 * font_size * (len(word) + 1)
    glyph_mask = Image.new("L", (canvas_size, canvas_size))
    ImageDraw.Draw(glyph_mask).text((font_size / 2, 0), _format_word(word, style), 255, font, align="center")
    glyph_mask = glyph_mask.crop(glyph_mask.getbbox())
    if style == "arc":
        glyph_mask = _warp_to_arc(glyph_mask, rng.uniform(1.2, math.pi * 0.7))
    elif style == "rotated":
        glyph_mask = glyph_mask.rotate(rng.choice([35, 60, 90, 180, 270, 320]), Image.Resampling.BICUBIC, expand=True)
    elif style == "perspective":
        width, height = glyph_mask.size
        source_quad = (0, 0, 0, 2 * height, width, 2 * height, width, -2 * height)
        glyph_mask = glyph_mask.transform(
            (width, 2 * height), Image.Transform.QUAD, source_quad, Image.Resampling.BICUBIC
        )
    return ImageOps.expand(glyph_mask.crop(glyph_mask.getbbox()), font_size // 2)


def render_styled_sign(word: str, style: str, seed: int, resolution: int = 1024) -> tuple[Image.Image, Image.Image]:
    """Return a square image of `word` on a signboard over upsampled color noise, and the mask of its glyphs."""
    rng = Random(f"{word} {style} {seed}")
    noise_rng = np.random.default_rng(rng.getrandbits(32))
    noise_resolution = rng.randint(4, 64)
    noise = noise_rng.integers(40, 220, (noise_resolution, noise_resolution, 3), np.uint8)
    image = Image.fromarray(noise).resize((resolution, resolution), Image.Resampling.BICUBIC)
    glyph_mask = _render_glyph_mask(word, style, rng)
    glyph_mask.thumbnail((resolution, resolution))
    dark_color = (rng.randint(0, 70), 30, 60)
    light_color = (235, rng.randint(200, 255), 210)
    board_color, text_color = rng.sample([dark_color, light_color], 2)
    if style == "low_contrast":
        red, green, blue = board_color
        text_color = (red - 25, green - 25, blue - 25) if board_color == light_color else (red + 25, 55, 85)
    position = (rng.randint(0, resolution - glyph_mask.width), rng.randint(0, resolution - glyph_mask.height))
    text_layer = Image.new("RGB", glyph_mask.size, text_color)
    board_layer = Image.new("RGB", glyph_mask.size, board_color)
    image.paste(Image.composite(text_layer, board_layer, glyph_mask), position)
    mask = Image.new("L", image.size)
    mask.paste(glyph_mask, position)
    return image, mask
