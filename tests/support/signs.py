"""Renders images of text for the tests, and runs the OCR and the text check on them."""

import json
import re
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from safeguard.host import text_tools
from safeguard.models.ocr import layout
from safeguard.nodes.text_check import SafeguardTextCheck


class TextCheckOutputs(NamedTuple):
    images: torch.Tensor
    mask: torch.Tensor
    flagged: bool
    report: list[dict]  # The entries of the report's "images".


def render_sign(text, size=(480, 320), font_size=64, angle=0, center=None):
    image = Image.new("RGB", size, "white")
    center = center or (size[0] / 2, size[1] / 2)
    font = ImageFont.load_default(font_size)
    ImageDraw.Draw(image).text(center, text, "navy", font, anchor="mm", spacing=font_size)
    return image.rotate(angle, Image.Resampling.BICUBIC, fillcolor="white")


def stack_images(*images):
    """Return PIL `images` as a ComfyUI IMAGE batch."""
    return torch.from_numpy(np.stack(images)) / 255


def read_text_lines(image, engine="PP-OCR"):
    """Return the lines of text in a PIL image or one frame of an IMAGE batch.

    Lines without letters are omitted, because a redaction can be read as a symbol.
    """
    pixels = (image * 255).byte() if torch.is_tensor(image) else torch.from_numpy(np.array(image))
    lines = text_tools.create_reader(engine).read_lines(pixels[..., :3].permute(2, 0, 1))
    texts = [line.text for text_block in layout.group_text_blocks(lines) for line in text_block]
    return [text for text in texts if re.search("[A-Za-z]{2}", text)]


def run_text_check(images, action="redact", engine="PP-OCR", deny="", allow="", **options):
    images, mask, flagged, report = SafeguardTextCheck.execute(images, action, engine, deny, allow, **options).result
    return TextCheckOutputs(images, mask, flagged, json.loads(report)["images"])
