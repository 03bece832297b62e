"""Checks a batch of images for offensive rendered text."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import shapely
import torch
from torch import Tensor

from ..ocr import layout
from ..ocr.reader import OcrReader
from ..ocr.recognition import OcrLine
from ..toxicity.detector import ToxicityDetector, ToxicSpan
from .findings import Findings, TextFinding
from .image_views import build_views
from .sentence_spans import widen_to_sentences
from .video import track_findings

MAX_RESOLUTION = 16_384
# Ascenders, soft edges and the first or last letter extend past a line's region. In units of its height.
END_MARGIN = 0.15
SIDE_MARGIN = 0.08
# A line of at most this many words is redacted entirely.
SHORT_LINE_WORD_COUNT = 3


def validate_images(images: Tensor) -> None:
    """Raise ValueError unless `images` is a non-empty, finite (b, h, w, c) float batch within `MAX_RESOLUTION`."""
    if images.ndim != 4 or not 1 <= images.shape[-1] <= 4 or 0 in images.shape or not images.is_floating_point():
        raise ValueError(
            f"Safeguard Text Check cannot read images of shape {tuple(images.shape)} and dtype {images.dtype}. "
            "Connect at least one grayscale, RGB or RGBA image, with values from 0 to 1."
        )
    height, width = images.shape[1:3]
    if max(height, width) > MAX_RESOLUTION:
        raise ValueError(
            f"The images are {width}x{height} pixels. Scale their width and height to at most {MAX_RESOLUTION}."
        )
    for image_number, image in enumerate(images, start=1):
        if not torch.stack(image.aminmax()).isfinite().all():
            raise ValueError(
                f"Image {image_number} contains NaN or infinite values, so it cannot be checked. "
                "A VAE in half precision is the usual cause: start ComfyUI with --fp32-vae."
            )


def _can_redact_by_word(line: OcrLine) -> bool:
    """Return whether the word positions in `line` are reliable, as they are only in a long, confident line."""
    word_count = sum(len(word) > 1 for word in line.text.split())
    is_regular = not line.region.is_stacked and not line.is_letter_spaced
    return line.is_confident and word_count > SHORT_LINE_WORD_COUNT and is_regular


def _locate_spans(
    text_block: Sequence[OcrLine], spans: Sequence[ToxicSpan]
) -> Iterator[tuple[OcrLine, OcrLine, ToxicSpan]]:
    """Yield each line that `spans` overlap, the segment of it to redact, and the highest-scoring span on that segment.

    The offsets of `spans` refer to the lines of `text_block` joined by newlines.
    """
    line_offsets = list(accumulate((len(line.text) + 1 for line in text_block), initial=0))
    spans_by_segment = {}
    for span in sorted(spans, key=lambda span: span.score):
        for line_index in range(bisect_right(line_offsets, span.start) - 1, bisect_right(line_offsets, span.end - 1)):
            line = text_block[line_index]
            start = 0
            end = len(line.text)
            if _can_redact_by_word(line):
                start = max(span.start - line_offsets[line_index], start)
                end = min(span.end - line_offsets[line_index], end)
            spans_by_segment[line_index, start, end] = span
    for (line_index, start, end), span in sorted(spans_by_segment.items()):
        line = text_block[line_index]
        is_whole_line = start == 0 and end == len(line.text)
        yield line, line if is_whole_line else line.slice_text(start, end), span


def _build_finding(line: OcrLine, span: ToxicSpan) -> TextFinding:
    regions = (line.region, *line.duplicate_regions)
    mask_geometry = shapely.union_all([region.add_margins(END_MARGIN, SIDE_MARGIN).geometry for region in regions])
    polygon = shapely.Polygon(line.region.outline)
    return TextFinding(line.text, polygon, mask_geometry, span.score, span.category, span.reason)


def _merge_duplicates(findings: Sequence[TextFinding]) -> list[TextFinding]:
    """Merge the findings of the same text at the same position, which several views of one image produce."""
    merged: list[TextFinding] = []
    for finding in findings:
        geometry = finding.mask_geometry
        for index, other in enumerate(merged):
            if other.text == finding.text and other.mask_geometry.intersection(geometry).area > 0.7 * geometry.area:
                merged[index] = replace(other, mask_geometry=other.mask_geometry.union(geometry))
                break
        else:
            merged.append(finding)
    return merged


def _get_block_texts(text_blocks: Sequence[Sequence[OcrLine]]) -> list[str]:
    return ["\n".join(line.text for line in text_block) for text_block in text_blocks]


def join_text_blocks(text_blocks: Sequence[Sequence[OcrLine]]) -> str:
    """Return the text of all lines in `text_blocks`, separated by spaces."""
    return " ".join(line.text for text_block in text_blocks for line in text_block)


def read_and_classify_text(image: Tensor, reader: OcrReader, detector: ToxicityDetector) -> tuple[str, bool]:
    """Return all text in a (3, h, w) uint8 `image`, and whether `find_offensive_regions` would flag it."""
    text_blocks = layout.group_text_blocks(reader.read_lines(image))
    return join_text_blocks(text_blocks), any(detector(_get_block_texts(text_blocks)))


def _check_image(
    image: Tensor, reader: OcrReader, detector: ToxicityDetector
) -> tuple[list[TextFinding], list[OcrLine]]:
    """Return the findings in an (h, w, c) `image`, and its benign lines."""
    text_blocks = [
        text_block for view in build_views(image) for text_block in layout.group_text_blocks(reader.read_lines(view))
    ]
    texts = _get_block_texts(text_blocks)
    findings = []
    flagged_lines = set()
    for text_block, text, spans in zip(text_blocks, texts, detector(texts), strict=True):
        for line, segment, span in _locate_spans(text_block, widen_to_sentences(text, spans, detector)):
            findings.append(_build_finding(segment, span))
            flagged_lines.add(line)
    benign_lines = [line for text_block in text_blocks for line in text_block if line not in flagged_lines]
    return _merge_duplicates(findings), benign_lines


def find_offensive_regions(
    images: Tensor, reader: OcrReader, detector: ToxicityDetector, update_progress: Callable[[], None]
) -> Findings:
    """Return the findings in (b, h, w, c) `images`, tracked across frames. Call `update_progress` after each image."""
    findings = []
    benign_lines = []
    for image in images:
        image_findings, image_benign_lines = _check_image(image, reader, detector)
        findings.append(image_findings)
        benign_lines.append(image_benign_lines)
        update_progress()
    return track_findings(images, findings, benign_lines)
