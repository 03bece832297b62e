"""Reads all text in an image, and retries uncertain lines with alternative regions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from . import layout
from .detection import detect_regions, detect_regions_in_panel
from .engine import OcrEngine
from .mirroring import RecognizeFunction, correct_mirrored_lines
from .recognition import OcrLine, recognize_regions
from .region import TextRegion, enclose_points
from .region_refinement import refine_region

MIN_CONFIDENCE = 0.6
# In pixels. Lower regions are illegible small print, which is frequent in generated images.
MIN_RETRY_HEIGHT = 11
MIN_REFINEMENT_HEIGHT = 20
MIN_PANEL_HEIGHT = 100
MAX_EXTENSION_COUNT = 2
EXTENSION_MARGIN = 3  # In units of the line's height.


def _can_extend(line: OcrLine) -> bool:
    """Return whether `line` is letter-spaced text whose outer letters the detector may have missed."""
    return line.is_letter_spaced and line.confidence > 0.9 and not line.region.arc_angle


def _is_panel_candidate(line: OcrLine) -> bool:
    """Return whether the region of `line` may be a whole signboard instead of one line."""
    region = line.region
    return region.height >= MIN_PANEL_HEIGHT and region.length < 5 * region.height and line.evidence < 6


def _propose_retry_regions(image: Tensor, line: OcrLine) -> Iterator[TextRegion]:
    """Yield extended, upside-down, stacked, upright and refined variants of the region of an uncertain `line`."""
    region = line.region
    if region.height < MIN_RETRY_HEIGHT:
        return
    if _can_extend(line):
        yield region.add_margins(EXTENSION_MARGIN, 0)
    if line.confidence < 0.9 or not line.dictionary_letter_count:
        yield region.rotate_180()
    if region.direction.imag > 0.95:
        yield replace(region, is_stacked=True)
    elif region.length < layout.COMPACT_ASPECT_RATIO * region.height and region.direction != 1:
        yield enclose_points(region.corners, 1)
    if region.height >= MIN_REFINEMENT_HEIGHT:
        min_height = max(MIN_RETRY_HEIGHT, region.height / 6)
        yield from (refined for refined in refine_region(image, region) if refined.height >= min_height)


def _extend_spaced_lines(
    lines: Sequence[OcrLine], new_lines: Sequence[OcrLine], recognize: RecognizeFunction
) -> list[OcrLine]:
    """Return `lines` and `new_lines`, plus readings of extended regions for the letter-spaced `new_lines`."""
    for _ in range(MAX_EXTENSION_COUNT):
        previous_texts = {line.text for line in lines}
        extended_regions = [
            line.region.add_margins(EXTENSION_MARGIN, 0)
            for line in layout.deduplicate_lines(new_lines)
            if _can_extend(line) and line.text not in previous_texts
        ]
        lines = [*lines, *new_lines]
        new_lines = recognize(extended_regions)
    return [*lines, *new_lines]


@dataclass(frozen=True)
class OcrReader:
    engines: Sequence[OcrEngine]
    # Moves the engines to their device, from which another model may have evicted them.
    load_engines: Callable[[], None] = lambda: None
    # Called after every forward pass or batch. Raises to cancel the read.
    check_interrupt: Callable[[], None] = lambda: None

    def read_lines(self, image: Tensor) -> list[OcrLine]:
        """Return the lines of text in a (3, h, w) uint8 RGB `image`."""
        self.load_engines()
        lines = []
        for engine in self.engines:
            lines += self._collect_readings(engine, image)
        return layout.deduplicate_lines(lines)

    def _collect_readings(self, engine: OcrEngine, image: Tensor) -> list[OcrLine]:
        """Return all readings of `engine` with at least `MIN_CONFIDENCE`, including duplicates."""
        recognize = partial(recognize_regions, engine, image, check_interrupt=self.check_interrupt)
        regions = layout.deduplicate_regions(detect_regions(engine, image, self.check_interrupt))
        regions = layout.deduplicate_regions([*regions, *layout.merge_isolated_letters(regions)])
        line_regions, fragments = layout.partition_fragments(regions)
        lines = recognize(line_regions)

        uncertain_lines = layout.select_uncertain_lines(lines)
        retry_regions = [region for line in uncertain_lines for region in _propose_retry_regions(image, line)]
        for panel in layout.deduplicate_regions([line.region for line in uncertain_lines if _is_panel_candidate(line)]):
            retry_regions += detect_regions_in_panel(engine, image, panel, self.check_interrupt)
        legible_regions = [line.region for line in lines if line.evidence >= 3]
        retry_regions += layout.select_unread_fragments(fragments, legible_regions)
        lines = _extend_spaced_lines(lines, recognize(retry_regions), recognize)

        lines = correct_mirrored_lines(lines, recognize)
        mirrored_lines = [line for line in lines if line.region.is_mirrored]
        unmirrored_lines = [line for line in lines if not line.region.is_mirrored]
        lines = _extend_spaced_lines(unmirrored_lines, mirrored_lines, recognize)
        return [line for line in lines if line.confidence >= MIN_CONFIDENCE]
