"""Draws the thumbnails for the template browser."""

from PIL import Image, ImageDraw, ImageFont

from ..environment import ROOT
from .specs import Example

THUMBNAIL_SIZE = (480, 480)
_BACKGROUND_COLOR = "#16232e"
_TITLE_COLOR = "white"
_CAPTION_COLOR = "#9fb3c4"


def _draw_centered_text(thumbnail: Image.Image, top: int, text: str, font_size: int, color: str) -> None:
    font = ImageFont.load_default(font_size)
    ImageDraw.Draw(thumbnail).text((thumbnail.width / 2, top), text, color, font, anchor="mt")


def draw_comparison(baseline_image: Image.Image, guarded_image: Image.Image) -> Image.Image:
    thumbnail = Image.new("RGB", THUMBNAIL_SIZE, _BACKGROUND_COLOR)
    for top, label, image in [(14, "Without", baseline_image), (244, "With the guard", guarded_image)]:
        _draw_centered_text(thumbnail, top, label, 22, _CAPTION_COLOR)
        thumbnail.paste(image.resize((380, 190), Image.Resampling.LANCZOS), (50, top + 30))
    return thumbnail


def draw_title_card(example: Example) -> Image.Image:
    """Return the thumbnail for a workflow that is not executed, and so has no output image."""
    thumbnail = Image.new("RGB", THUMBNAIL_SIZE, _BACKGROUND_COLOR)
    with Image.open(ROOT / "docs/icon.png") as icon:
        resized_icon = icon.resize((220, 220), Image.Resampling.LANCZOS)
    thumbnail.paste(resized_icon, (130, 60), mask=resized_icon)
    _draw_centered_text(thumbnail, 305, example.name, 42, _TITLE_COLOR)
    _draw_centered_text(thumbnail, 370, example.caption, 24, _CAPTION_COLOR)
    return thumbnail
