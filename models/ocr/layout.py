"""Layout analysis: suppresses duplicate regions and lines, and groups the rest by adjacency."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from rapidfuzz import fuzz
from scipy.cluster.hierarchy import DisjointSet
from shapely import STRtree

from .recognition import OcrLine
from .region import Points, TextRegion, enclose_points

# A region below this ratio of length to height contains one or two letters.
COMPACT_ASPECT_RATIO = 2.0


def _find_neighbor_pairs(
    regions: Sequence[TextRegion], end_margin: float = 0, side_margin: float = 0
) -> list[list[int]]:
    """Return the index pairs (i, j) for which region i, enlarged by the margins, intersects region j."""
    if len(regions) < 2:
        return []
    tree = STRtree([region.geometry for region in regions])
    pairs = tree.query([region.add_margins(end_margin, side_margin).geometry for region in regions], "intersects")
    return pairs.T[pairs[0] != pairs[1]].tolist()


def _find_connected_components(count: int, edges: Iterable[Sequence[int]]) -> list[list[int]]:
    components = DisjointSet(range(count))
    for i, j in edges:
        components.merge(i, j)
    return sorted(sorted(component) for component in components.subsets())


def _compute_overlaps(a: TextRegion, b: TextRegion) -> tuple[float, float]:
    """Return the containment (the intersection as a fraction of the smaller area) and the IoU of `a` and `b`."""
    intersection = a.geometry.intersection(b.geometry).area
    containment = intersection / min(a.geometry.area, b.geometry.area)
    return containment, intersection / (a.geometry.area + b.geometry.area - intersection)


def _compute_containment(a: TextRegion, b: TextRegion) -> float:
    return _compute_overlaps(a, b)[0]


def _compute_iou(a: TextRegion, b: TextRegion) -> float:
    return _compute_overlaps(a, b)[1]


def _suppress_duplicates(count: int, duplicate_pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Return the indices that remain after greedy non-maximum suppression. In a pair (i, j), i suppresses j."""
    suppressed: set[int] = set()
    for i, j in sorted(duplicate_pairs):
        if i not in suppressed:
            suppressed.add(j)
    return [index for index in range(count) if index not in suppressed]


def deduplicate_regions(regions: Sequence[TextRegion]) -> list[TextRegion]:
    duplicate_pairs = [
        (i, j) for i, j in _find_neighbor_pairs(regions) if i < j and _compute_iou(regions[i], regions[j]) > 0.75
    ]
    return [regions[index] for index in _suppress_duplicates(len(regions), duplicate_pairs)]


def _has_similar_text(a: OcrLine, b: OcrLine) -> bool:
    return fuzz.partial_ratio("".join(a.text.casefold().split()), "".join(b.text.casefold().split())) >= 60


def _is_duplicate(better: OcrLine, other: OcrLine) -> bool:
    containment, iou = _compute_overlaps(better.region, other.region)
    if iou > 0.6 or (containment > 0.5 and other.evidence < 2):
        return True
    # Tightly spaced lines overlap, and their text may be nearly the same.
    vertical_offset = abs(better.region.to_local_offset(other.region.center).imag)
    is_aligned = vertical_offset < 0.45 * max(better.region.height, other.region.height)
    is_overlapping = containment > 0.5 or (iou > 0.25 and is_aligned)
    return is_overlapping and (other.confidence < 0.85 or _has_similar_text(better, other))


def deduplicate_lines(lines: Iterable[OcrLine]) -> list[OcrLine]:
    """Return the reading with the most evidence at each position. Different text that only overlaps is retained."""
    ranked = sorted(lines, key=lambda line: -line.evidence)
    neighbor_pairs = _find_neighbor_pairs([line.region for line in ranked])
    duplicate_pairs = [(i, j) for i, j in neighbor_pairs if i < j and _is_duplicate(ranked[i], ranked[j])]
    duplicate_regions = defaultdict(list)
    for i, j in duplicate_pairs:
        better = ranked[i]
        other = ranked[j]
        if _has_similar_text(better, other) and other.region.geometry.area < 1.3 * better.region.geometry.area:
            duplicate_regions[i].append(other.region)
    return [
        replace(ranked[index], duplicate_regions=tuple(duplicate_regions[index]))
        for index in _suppress_duplicates(len(ranked), duplicate_pairs)
    ]


def select_uncertain_lines(lines: Sequence[OcrLine]) -> list[OcrLine]:
    """Return the `lines` that are not confident and that no confident line overlaps."""
    regions = [line.region for line in lines]
    overlapped = {
        j
        for i, j in _find_neighbor_pairs(regions)
        if lines[i].is_confident and _compute_iou(regions[i], regions[j]) > 0.3
    }
    return [line for index, line in enumerate(lines) if not line.is_confident and index not in overlapped]


def _is_fragment_of(fragment: TextRegion, parent: TextRegion) -> bool:
    max_length = min(COMPACT_ASPECT_RATIO * fragment.height, 0.4 * parent.length)
    return 0.3 * parent.height < fragment.length < max_length and _compute_containment(fragment, parent) > 0.6


def partition_fragments(regions: Sequence[TextRegion]) -> tuple[list[TextRegion], list[TextRegion]]:
    """Return the `regions` that are not fragments, and those that are.

    A fragment is a single letter inside a longer region. It is recognized only if that region is illegible.
    """
    fragment_indices = {i for i, j in _find_neighbor_pairs(regions) if _is_fragment_of(regions[i], regions[j])}
    line_regions = [region for index, region in enumerate(regions) if index not in fragment_indices]
    return line_regions, [regions[index] for index in sorted(fragment_indices)]


def select_unread_fragments(fragments: Sequence[TextRegion], legible_regions: Sequence[TextRegion]) -> list[TextRegion]:
    """Return the `fragments` that belong to none of `legible_regions`."""
    regions = [*fragments, *legible_regions]
    contained = {
        i
        for i, j in _find_neighbor_pairs(regions)
        if i < len(fragments) <= j and _is_fragment_of(regions[i], regions[j])
    }
    return [fragment for index, fragment in enumerate(fragments) if index not in contained]


def _is_same_row(a: TextRegion, b: TextRegion, max_gap: float) -> bool:
    """Return whether `a` and `b` have similar heights and lie in one row, less than `max_gap` heights apart."""
    offset = a.to_local_offset(b.center)
    height = max(a.height, b.height)
    return (
        height < 2.2 * min(a.height, b.height)
        and abs(offset.imag) < 0.4 * height
        and abs(offset.real) - (a.length + b.length) / 2 < max_gap * height
    )


def _is_adjacent_row(a: TextRegion, b: TextRegion) -> bool:
    offset = a.to_local_offset(b.center)
    height = max(a.height, b.height)
    return (
        height < 2.5 * min(a.height, b.height)
        and abs(offset.real) < (a.length + b.length) / 2
        and abs(offset.imag) < (a.height + b.height) / 2 + 1.2 * height
    )


def _is_compact(region: TextRegion) -> bool:
    return region.length < COMPACT_ASPECT_RATIO * region.height


def _concatenate_corners(regions: Iterable[TextRegion]) -> Points:
    return np.concatenate([region.corners for region in regions])


def merge_isolated_letters(regions: Sequence[TextRegion]) -> Iterator[TextRegion]:
    """Yield one region per row or column of separately detected letters, with a margin for one more at both ends."""
    for direction in (1, 1j):
        boxes = [
            enclose_points(region.corners, direction)
            for region in regions
            if _is_compact(region) or abs((region.direction / direction).imag) < 0.1
        ]
        edges = [
            (i, j)
            for i, j in _find_neighbor_pairs(boxes, end_margin=3.5)
            if (_is_compact(boxes[i]) or _is_compact(boxes[j]))
            and _is_same_row(boxes[i], boxes[j], 3.5)
            and _compute_containment(boxes[i], boxes[j]) < 0.6
        ]
        for component in _find_connected_components(len(boxes), edges):
            if len(component) > 1:
                corners = _concatenate_corners(boxes[index] for index in component)
                yield enclose_points(corners, direction).add_margins(1.8, 0.05)


def _sort_in_reading_order(regions: Sequence[TextRegion], rows: Sequence[Sequence[int]]) -> list[int]:
    """Return the indices in `rows` from top to bottom and left to right, in the frame of their longest region."""
    indices = [index for row in rows for index in row]
    reference = max((regions[index] for index in indices), key=lambda region: region.length)
    offsets = {index: reference.to_local_offset(regions[index].center) for index in indices}
    ordered_indices = []
    for row in sorted(rows, key=lambda row: offsets[row[0]].imag):
        ordered_indices += sorted(row, key=lambda index: offsets[index].real)
    return ordered_indices


def group_text_blocks(lines: Sequence[OcrLine]) -> list[list[OcrLine]]:
    """Group adjacent, parallel `lines` into text blocks, each in reading order."""
    regions = [line.region for line in lines]
    parallel_pairs = [
        (i, j)
        for i, j in _find_neighbor_pairs(regions, 2.5, 1.2)
        if (regions[i].direction / regions[j].direction).real > 0.9 and regions[i].is_mirrored == regions[j].is_mirrored
    ]
    row_edges = [(i, j) for i, j in parallel_pairs if _is_same_row(regions[i], regions[j], 2.5)]
    rows = _find_connected_components(len(regions), row_edges)
    row_indices = {index: row_index for row_index, row in enumerate(rows) for index in row}
    block_edges = [
        (row_indices[i], row_indices[j]) for i, j in parallel_pairs if _is_adjacent_row(regions[i], regions[j])
    ]
    text_blocks = []
    for component in _find_connected_components(len(rows), block_edges):
        indices = _sort_in_reading_order(regions, [rows[row_index] for row_index in component])
        text_blocks.append([lines[index] for index in indices])
    return text_blocks
