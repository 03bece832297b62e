"""Recognizes the text in detected regions."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from wordfreq import get_frequency_dict

from ...utils.batching import batch_indices_by_key
from .engine import OcrEngine, require_finite
from .line_crops import crop_line, stretch_contrast
from .region import TextRegion

# Line crops are stretched to one of these aspect ratios, because the backend has a setup cost per input shape.
ASPECT_RATIO_BUCKETS = (1, 2, 3, 4, 6, 8, 11, 14, 18, 24, 32)
WINDOW_ASPECT_RATIO = ASPECT_RATIO_BUCKETS[-1]
WINDOW_OVERLAP = 4  # In units of the crop height.
MAX_BATCH_WIDTH = 64  # The total over a batch, in units of the crop height.
TOP_K = 4
# A character with this probability contributes 0 to `OcrLine.evidence`.
NEUTRAL_PROBABILITY = 0.75
DICTIONARY_LETTER_BONUS = 0.3
UPSIDE_DOWN_PENALTY = 0.5


@dataclass(frozen=True, eq=False)
class OcrLine:
    text: str
    region: TextRegion
    probabilities: tuple[float, ...]  # One per character of `text`, excluding spaces.
    positions: tuple[float, ...]  # Of the same characters, as fractions of the region's length.
    duplicate_regions: tuple[TextRegion, ...] = ()  # Of suppressed readings of the same text.

    @property
    def character_count(self) -> int:
        return len(self.probabilities)

    @property
    def confidence(self) -> float:
        """The mean probability of the characters."""
        return sum(self.probabilities) / max(self.character_count, 1)

    @cached_property
    def evidence(self) -> float:
        """The score that ranks readings. Unlike `confidence`, it does not favor one that omits difficult letters."""
        character_evidence = sum(1 - math.log(probability, NEUTRAL_PROBABILITY) for probability in self.probabilities)
        is_upside_down = (-1 if self.region.is_mirrored else 1) * self.region.direction.real < -0.5
        penalty = UPSIDE_DOWN_PENALTY if is_upside_down else 0
        return character_evidence + DICTIONARY_LETTER_BONUS * self.dictionary_letter_count - penalty

    @cached_property
    def dictionary_letter_count(self) -> int:
        """The total length of the English words of three or more letters in `text`."""
        frequencies = get_frequency_dict("en")
        return sum(
            len(word)
            for word in re.findall(r"[^\W\d]{3,}", self.text.casefold())
            if frequencies.get(word, 0) > (1e-7 if len(word) > 3 else 1e-5)
        )

    @property
    def is_letter_spaced(self) -> bool:
        """Whether the mean distance between characters exceeds the height of the line."""
        return 2 <= self.character_count < self.region.length / self.region.height

    @property
    def is_confident(self) -> bool:
        """Whether the reading needs no retry. An upside-down short word can be misread with high probabilities."""
        if self.character_count < max(3, self.region.length / self.region.height / 2):
            return False
        if self.character_count >= 12:
            return self.confidence >= 0.95
        if self.is_letter_spaced:
            return False
        return min(self.probabilities) >= (0.9 if self.dictionary_letter_count else 0.995)

    def slice_text(self, start: int, end: int) -> "OcrLine":
        """Return the line for `text[start:end]`, whose region ends halfway to the adjacent characters."""
        first_index = len("".join(self.text[:start].split()))
        end_index = len("".join(self.text[:end].split()))
        boundaries = [0, *((before + after) / 2 for before, after in pairwise(self.positions)), 1]
        lower = boundaries[first_index]
        upper = boundaries[end_index]
        if upper <= lower:
            return self
        return OcrLine(
            self.text[start:end].strip(),
            self.region.slice_length(lower, upper),
            self.probabilities[first_index:end_index],
            tuple((position - lower) / (upper - lower) for position in self.positions[first_index:end_index]),
        )


def _respace_characters(characters: Sequence[str], columns: Sequence[int]) -> str:
    """Join letter-spaced `characters`, with a space only where the gap between `columns` is well above the median."""
    gaps = np.diff(columns)
    word_ends = [*(gaps > 1.55 * np.median(gaps)), False]
    return "".join(f"{char} " if is_word_end else char for char, is_word_end in zip(characters, word_ends, strict=True))


def _decode_ctc(engine: OcrEngine, region: TextRegion, top_probabilities: NDArray, top_classes: NDArray) -> OcrLine:
    """Decode the best path from the (columns, TOP_K) most probable classes of one line crop."""
    # A letter's probability is the sum over its uppercase, lowercase and full-width forms.
    letter_ids = engine.letter_ids[top_classes]
    pooled = ((letter_ids[:, :, None] == letter_ids[:, None]) * top_probabilities[:, None]).sum(-1)
    column_count = len(top_classes)
    best_classes = top_classes[np.arange(column_count), pooled.argmax(-1)]
    run_starts = np.flatnonzero(np.diff(engine.letter_ids[best_classes], prepend=-1))
    run_peaks = np.maximum.reduceat(pooled.max(-1), run_starts)
    symbols = [engine.alphabet[best_classes[column]] for column in run_starts]

    characters = []
    columns = []
    probabilities = []
    for symbol, column, peak in zip(symbols, run_starts, run_peaks, strict=True):
        for char in symbol:  # A blank is empty, and a ligature has several characters.
            if not char.isspace():
                characters.append(char)
                columns.append(int(column))
                probabilities.append(float(peak))
    text = "".join(symbols).strip()
    if sum(len(word) == 1 for word in text.split()) >= max(3, 0.3 * len(characters)):
        text = _respace_characters(characters, columns)
    return OcrLine(text, region, tuple(probabilities), tuple((column + 0.5) / column_count for column in columns))


def _get_windows(width: int, height: int) -> list[tuple[int, int, int]]:
    """Split a line crop into overlapping windows.

    Return each window's offset in the crop, and the start and end of the pixels in it whose logits are used.
    """
    window_width = WINDOW_ASPECT_RATIO * height
    overlap = WINDOW_OVERLAP * height
    offsets = range(0, max(width - overlap, 1), window_width - overlap)
    windows = []
    for offset in offsets:
        valid_start = overlap // 2 if offset > 0 else 0
        valid_end = window_width - overlap // 2 if offset < offsets[-1] else window_width
        windows.append((offset, valid_start, valid_end))
    return windows


def _select_aspect_ratio(region: TextRegion) -> int:
    """Return the bucket for `region` or, if it exceeds all of them, the aspect ratio of a whole number of windows."""
    aspect_ratio = region.length / region.height
    for bucket in ASPECT_RATIO_BUCKETS:
        if bucket >= 0.9 * aspect_ratio:
            return bucket
    stride = WINDOW_ASPECT_RATIO - WINDOW_OVERLAP
    return WINDOW_OVERLAP + stride * math.ceil((aspect_ratio - WINDOW_OVERLAP) / stride)


def _predict_top_classes(engine: OcrEngine, line_crops: Tensor) -> tuple[NDArray, NDArray]:
    """Return the (b, columns, TOP_K) probabilities and classes for (b, 3, h, w) `line_crops` of any width."""
    height, width = line_crops.shape[2:]
    probabilities = []
    classes = []
    for offset, valid_start, valid_end in _get_windows(width, height):
        window = line_crops[..., offset : offset + WINDOW_ASPECT_RATIO * height]
        logits = engine.predict_logits(window).float()
        column_width = window.shape[-1] / logits.shape[1]
        valid_logits = logits[:, round(valid_start / column_width) : round(valid_end / column_width)]
        top = valid_logits.softmax(-1).topk(TOP_K)
        probabilities.append(top.values)
        classes.append(top.indices)
    return torch.cat(probabilities, dim=1).cpu().numpy(), torch.cat(classes, dim=1).cpu().numpy()


def recognize_regions(
    engine: OcrEngine, image: Tensor, regions: Sequence[TextRegion], check_interrupt: Callable[[], None]
) -> list[OcrLine]:
    """Return one line for each of `regions` in a (3, h, w) uint8 `image`, in the same order."""
    aspect_ratios = [_select_aspect_ratio(region) for region in regions]
    height = engine.line_crop_height
    lines = {}
    for indices in batch_indices_by_key(aspect_ratios, lambda aspect_ratio: max(MAX_BATCH_WIDTH // aspect_ratio, 1)):
        width = aspect_ratios[indices[0]] * height
        line_crops = [stretch_contrast(crop_line(image, regions[index], height, width)) for index in indices]
        probabilities, classes = _predict_top_classes(engine, torch.stack(line_crops))
        for row, index in enumerate(indices):
            lines[index] = _decode_ctc(engine, regions[index], require_finite(probabilities[row]), classes[row])
        check_interrupt()
    return [lines[index] for index in range(len(regions))]
