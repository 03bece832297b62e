"""Re-reads lines as mirror images where the unmirrored reading has low confidence or few dictionary words."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from shapely import STRtree

from . import layout
from .recognition import OcrLine
from .region import TextRegion

RecognizeFunction = Callable[[Sequence[TextRegion]], list[OcrLine]]

MIN_HEIGHT = 11  # pixels
# A long line is first probed on a crop of this aspect ratio, which bounds the cost of garbled small print.
PROBE_ASPECT_RATIO = 4
PROBE_CONFIDENCE_TOLERANCE = 0.05
MIN_CONFIDENCE = 0.88
CERTAIN_CONFIDENCE = 0.995
MIN_CHARACTER_COUNT = 3
# The `OcrLine.evidence` by which a mirrored reading must exceed the unmirrored one to establish a reflection.
MIN_EVIDENCE_GAIN = 0.75
# Next to an established reflection it may be this much lower, since text such as "A" or "TOO" is symmetric.
MAX_EVIDENCE_LOSS = 0.6


def _is_reliable(line: OcrLine) -> bool:
    """Return whether `line` is confident, and dictionary words contain at least half of its ASCII characters."""
    ascii_count = sum(char.isascii() for char in line.text.replace(" ", ""))
    return line.is_confident and 2 * line.dictionary_letter_count >= ascii_count


def _select_candidates(lines: Sequence[OcrLine]) -> list[OcrLine]:
    """Return the best unreliable reading per position and region type: stacked, curved, long or short."""
    reliable_tree = STRtree([line.region.geometry for line in lines if _is_reliable(line)])
    lines_by_type = defaultdict(list)
    for line in lines:
        region = line.region
        geometry = region.geometry
        overlapping = reliable_tree.geometries.take(reliable_tree.query(geometry))
        is_duplicate = any(geometry.intersection(other).area > 0.5 * geometry.area for other in overlapping)
        # The recognizer may return no characters at all for a mirrored word.
        is_word_sized = line.character_count >= 2 or region.length >= layout.COMPACT_ASPECT_RATIO * region.height
        if region.height >= MIN_HEIGHT and is_word_sized and not is_duplicate:
            is_long = region.length > PROBE_ASPECT_RATIO * region.height
            lines_by_type[region.is_stacked, bool(region.arc_angle), is_long].append(line)
    return [line for group in lines_by_type.values() for line in layout.deduplicate_lines(group)]


def _crop_probe(region: TextRegion) -> TextRegion:
    fraction = PROBE_ASPECT_RATIO * region.height / region.length
    if fraction > 0.6 or region.is_stacked:
        return region
    return region.slice_length(0.5 - fraction / 2, 0.5 + fraction / 2)


def _align_reflection(region: TextRegion, reference: TextRegion) -> TextRegion:
    """Return the reflection of `region` whose reading direction is nearer to that of `reference`."""
    reflection = region.toggle_mirroring()
    return reflection if (reflection.direction / reference.direction).real > 0 else reflection.rotate_180()


def _is_better_reading(reflection: OcrLine, line: OcrLine) -> bool:
    if sum(map(str.isalpha, reflection.text)) < MIN_CHARACTER_COUNT or reflection.confidence < MIN_CONFIDENCE:
        return False
    if reflection.evidence >= max(line.evidence, 1) + MIN_EVIDENCE_GAIN:
        return True
    # A misspelled word gets no dictionary bonus, and its mirror image can read as a confident non-word.
    return (
        not line.dictionary_letter_count
        and reflection.character_count >= line.character_count
        and reflection.confidence >= CERTAIN_CONFIDENCE > line.confidence
    )


def _find_reflections(candidates: Sequence[OcrLine], recognize: RecognizeFunction) -> list[OcrLine]:
    """Return the mirrored readings that are clearly better than those in `candidates`."""
    crops = [_crop_probe(line.region) for line in candidates]
    mirrored_crops = [crop.toggle_mirroring() for crop in crops]
    probes = recognize([region for crop in mirrored_crops for region in (crop, crop.rotate_180())])
    pairs = []
    pending = []
    for index, (line, crop) in enumerate(zip(candidates, crops, strict=True)):
        line_probes = probes[2 * index : 2 * index + 2]
        pairs += [(line, probe) for probe in line_probes]
        probe = max(line_probes, key=lambda reading: reading.evidence)
        min_confidence = max(MIN_CONFIDENCE, line.confidence - PROBE_CONFIDENCE_TOLERANCE)
        if crop is not line.region and probe.confidence >= min_confidence:
            pending.append((line, _align_reflection(line.region, probe.region)))
    pairs += zip([line for line, _ in pending], recognize([region for _, region in pending]), strict=True)
    return [reflection for line, reflection in pairs if _is_better_reading(reflection, line)]


def correct_mirrored_lines(lines: Sequence[OcrLine], recognize: RecognizeFunction) -> list[OcrLine]:
    """Return `lines` with each reading of mirrored text replaced by the reading of its reflection."""
    reflections = _find_reflections(_select_candidates(lines), recognize)
    if not reflections:
        return list(lines)
    # The other crops of a mirrored line, and the adjacent lines of its text block, probably have the same reflection.
    neighborhoods = STRtree([reflection.region.add_margins(2.5, 1.2).geometry for reflection in reflections])
    regions = {}
    for index, line in enumerate(lines):
        nearby_regions = [
            reflections[match].region for match in neighborhoods.query(line.region.geometry, "intersects")
        ]
        if nearby_regions and not (_is_reliable(line) and line.dictionary_letter_count > MIN_CHARACTER_COUNT):
            nearest = min(nearby_regions, key=lambda region: abs(region.center - line.region.center))
            regions[index] = _align_reflection(line.region, nearest)
    readings = {reflection.region: reflection for reflection in reflections}
    unread_regions = [region for region in dict.fromkeys(regions.values()) if region not in readings]
    readings.update(zip(unread_regions, recognize(unread_regions), strict=True))
    corrected = list(lines)
    for index, region in regions.items():
        geometry = region.geometry
        enclosing = [
            line for line in reflections if line.region.geometry.intersection(geometry).area > 0.6 * geometry.area
        ]
        best_line = max([readings[region], *enclosing], key=lambda line: line.evidence)
        if best_line.confidence >= MIN_CONFIDENCE and best_line.evidence >= lines[index].evidence - MAX_EVIDENCE_LOSS:
            corrected[index] = best_line
    return list(dict.fromkeys([*corrected, *reflections]))
