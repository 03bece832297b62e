"""Tracks offensive text through a video, so that it is covered by a stable mask in every frame that shows it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter, itemgetter

import numpy as np
import shapely
from rapidfuzz import fuzz
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet
from shapely import Geometry, affinity
from torch import Tensor
from torch.nn import functional

from ..ocr.recognition import OcrLine
from .findings import Findings, TextFinding
from .template_matching import Template, enclose_geometry

MAX_GAP_FRAMES = 3
# A batch may also contain unrelated images. Thumbnails of adjacent frames of one shot differ by less than this.
MAX_THUMBNAIL_DIFFERENCE = 0.08
# Any two flat images are that close, so for those the limit is this plus half their contrast.
FLAT_THUMBNAIL_DIFFERENCE = 0.03
THUMBNAIL_SIZE = 16
MAX_SPEED = 1.5  # Per frame, in units of the square root of the text's area.
MIN_IOU = 0.3
MAX_JITTER = 0.15  # Of the detections of stationary text, in units of its height.
# Tracking stops where another finding overlaps this fraction of the text, which keeps the total work linear.
COVERED_FRACTION = 0.8
# Template correlations. A background alone can give a weak match, so a run of those is limited in length,
# unless the correlation keeps falling by MIN_DECAY, as it does while text fades.
WEAK_MATCH = 0.55
STRONG_MATCH = 0.8
EXACT_MATCH = 0.95
MAX_WEAK_FRAMES = 5
MIN_DECAY = 0.01
REFERENCE_CANDIDATE_COUNT = 5
VELOCITY_FRAMES = 4
# Covered after the last match of text that fades or blurs out gradually.
PADDING_FRAMES = 2
# Text is stationary if the union of its mask geometries exceeds the largest one by at most this factor in area.
MAX_STATIONARY_GROWTH = 1.5
# The mask's size is constant unless the text's size varies by more than this factor.
MAX_CONSTANT_SIZE_RATIO = 1.4
# The radii of the smoothing windows, in frames.
POSITION_RADIUS = 2
SIZE_RADIUS = 8


_Track = dict[int, TextFinding]  # One text instance by frame index, in ascending order.


def _is_similar_text(a: str, b: str) -> bool:
    return fuzz.partial_ratio(a.casefold(), b.casefold()) >= 60


def _compute_iou(a: Geometry, b: Geometry) -> float:
    intersection = a.intersection(b).area
    return intersection / (a.area + b.area - intersection)


def _get_center(finding: TextFinding) -> complex:
    return complex(*finding.mask_geometry.centroid.coords[0])


def _is_same_object(before: TextFinding, after: TextFinding, frame_count: int) -> bool:
    if _compute_iou(before.mask_geometry, after.mask_geometry) > MIN_IOU:
        return True
    distance = before.mask_geometry.centroid.distance(after.mask_geometry.centroid)
    max_distance = MAX_SPEED * frame_count * before.mask_geometry.area**0.5
    return distance <= max_distance and _is_similar_text(before.text, after.text)


def _is_replaced(text: str, geometry: Geometry, benign_lines: Sequence[OcrLine]) -> bool:
    """Return whether the OCR confidently read something other than `text`, or a part of it, in `geometry`."""
    for line in benign_lines:
        if line.confidence < 0.9 or line.character_count < 2:
            continue
        is_substring = "".join(line.text.casefold().split()) in "".join(text.casefold().split())
        is_other_word = line.is_confident and line.dictionary_letter_count and not is_substring
        is_different = is_other_word or not _is_similar_text(line.text, text)
        line_geometry = line.region.geometry
        if is_different and line_geometry.intersection(geometry).area > 0.3 * min(geometry.area, line_geometry.area):
            return True
    return False


def _transform_geometry(geometry: Geometry, scale: float, offset: complex) -> Geometry:
    return affinity.affine_transform(geometry, [scale, 0, 0, scale, offset.real, offset.imag])


def _stabilize_geometries(geometries: Sequence[Geometry]) -> list[Geometry]:
    """Return a superset of each of `geometries`: one fixed shape, or a rectangle that moves and scales smoothly."""
    union = shapely.union_all(geometries)
    if union.area <= MAX_STATIONARY_GROWTH * max(geometry.area for geometry in geometries):
        return [union] * len(geometries)
    direction = enclose_geometry(geometries[len(geometries) // 2]).direction
    rotation = np.array([[direction.real, -direction.imag], [direction.imag, direction.real]])
    points = [shapely.get_coordinates(geometry) @ rotation for geometry in geometries]
    lower = np.array([xy.min(0) for xy in points])
    upper = np.array([xy.max(0) for xy in points])
    # Odd reflection continues a constant velocity past both ends.
    padded = np.pad((lower + upper) / 2, ((POSITION_RADIUS,) * 2, (0, 0)), "reflect", reflect_type="odd")
    centers = ndimage.uniform_filter1d(padded, 2 * POSITION_RADIUS + 1, axis=0)[POSITION_RADIUS:-POSITION_RADIUS]
    # A moving average of a moving maximum of the same width is smooth, and never below the input.
    window = 2 * SIZE_RADIUS + 1
    extents = ndimage.maximum_filter1d(np.maximum(upper - centers, centers - lower), window, axis=0)
    extents = ndimage.uniform_filter1d(extents, window, axis=0)
    extents = np.where(extents.max(0) <= MAX_CONSTANT_SIZE_RATIO * extents.min(0), extents.max(0), extents)
    corners = centers[:, None] + extents[:, None] * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    return [shapely.Polygon(rectangle) for rectangle in corners @ rotation.T]


def _compute_shot_ids(images: Tensor) -> list[int]:
    """Return the number of cuts before each frame."""
    thumbnails = (
        functional.adaptive_avg_pool2d(image.float().clamp(0, 1).permute(2, 0, 1), THUMBNAIL_SIZE) for image in images
    )
    shot_ids = [0]
    # The mean is subtracted so that a flash is not a cut.
    for before, after in pairwise(thumbnail - thumbnail.mean() for thumbnail in thumbnails):
        contrast = float(max(before.abs().mean(), after.abs().mean()))
        difference = float((before - after).abs().mean())
        is_cut = difference >= min(MAX_THUMBNAIL_DIFFERENCE, FLAT_THUMBNAIL_DIFFERENCE + contrast / 2)
        shot_ids.append(shot_ids[-1] + is_cut)
    return shot_ids


def _can_continue(track: _Track, index: int, shot_ids: Sequence[int]) -> bool:
    """Return whether frame `index` is in the shot of `track`, at most `MAX_GAP_FRAMES` after its end."""
    last_index = next(reversed(track))
    return index - last_index <= MAX_GAP_FRAMES + 1 and shot_ids[last_index] == shot_ids[index]


def _link_detections(detections: Findings, shot_ids: Sequence[int]) -> list[_Track]:
    """Assign each detection to the nearest track that it can continue, or to a new one."""
    tracks: list[_Track] = []
    active_tracks: list[_Track] = []
    for index, findings in enumerate(detections):
        active_tracks = [track for track in active_tracks if _can_continue(track, index, shot_ids)]
        candidates = []
        for track in active_tracks:
            last_index, last_finding = next(reversed(track.items()))
            candidates += [
                (abs(_get_center(last_finding) - _get_center(finding)), track, finding)
                for finding in findings
                if _is_same_object(last_finding, finding, index - last_index)
            ]
        assigned_findings = set()
        for _, track, finding in sorted(candidates, key=itemgetter(0)):
            if index not in track and finding not in assigned_findings:
                track[index] = finding
                assigned_findings.add(finding)
        new_tracks = [{index: finding} for finding in findings if finding not in assigned_findings]
        tracks += new_tracks
        active_tracks += new_tracks
    return tracks


class _Tracker:
    """Infers findings for the frames in which the OCR missed text that it read in other frames."""

    def __init__(self, images: Tensor, detections: Findings, benign_lines: Sequence[Sequence[OcrLine]]) -> None:
        self._images = images
        self._detections = detections
        self._benign_lines = benign_lines
        self._shot_ids = _compute_shot_ids(images)
        self.findings = [list(findings) for findings in detections]  # Both detected and inferred.
        self.objects = DisjointSet(finding for findings in detections for finding in findings)
        tracks = _link_detections(detections, self._shot_ids)
        for track in tracks:
            for (first_index, before), (last_index, after) in pairwise(track.items()):
                self.objects.merge(before, after)
                self._interpolate_gap(first_index, before, last_index, after)
        for track in tracks:
            self._extend_track(track, 1)
        for track in tracks:
            self._extend_track(track, -1)

    def _add_finding(self, index: int, finding: TextFinding, source: TextFinding) -> None:
        self.findings[index].append(finding)
        self.objects.add(finding)
        self.objects.merge(source, finding)

    def _interpolate_gap(self, first_index: int, before: TextFinding, last_index: int, after: TextFinding) -> None:
        """Cover the text in the frames between two detections, at its matched or else its interpolated position."""
        displacement = _get_center(after) - _get_center(before)
        origin = enclose_geometry(before.mask_geometry)
        template = None
        reason = f"found in images {first_index + 1} and {last_index + 1} of the same shot"
        for index in range(first_index + 1, last_index):
            template = template or Template(self._images[first_index], origin)
            offset = displacement * (index - first_index) / (last_index - first_index)
            match, correlation = template.find_match(
                self._images[index], replace(origin, center=origin.center + offset)
            )
            if correlation >= STRONG_MATCH:
                offset = match.center - origin.center
            shifted_before = _transform_geometry(before.mask_geometry, 1, offset)
            shifted_after = _transform_geometry(after.mask_geometry, 1, offset - displacement)
            mask_geometry = shifted_before.union(shifted_after)
            if correlation >= EXACT_MATCH or not _is_replaced(before.text, mask_geometry, self._benign_lines[index]):
                polygon = _transform_geometry(before.polygon, 1, offset)
                inferred = replace(before, polygon=polygon, mask_geometry=mask_geometry, reason=reason)
                self._add_finding(index, inferred, before)

    def _extend_track(self, track: _Track, step: int) -> None:
        """Follow `track` past its last (`step` 1) or first (`step` -1) frame until it is lost or already covered."""
        source = track[max(track) if step > 0 else min(track)]
        for index, finding in self._match_frames(track, step):
            geometry = finding.mask_geometry
            is_covered = False
            for other in self.findings[index]:
                if _compute_iou(geometry, other.mask_geometry) > MIN_IOU:
                    self.objects.merge(source, other)
                is_covered |= geometry.intersection(other.mask_geometry).area > COVERED_FRACTION * geometry.area
            if is_covered:
                return
            self._add_finding(index, finding, source)

    def _select_reference(self, track: _Track, source: TextFinding) -> Template:
        """Return the highest-contrast template of `source`'s text. A faint one would also match its background."""
        indices = [index for index, finding in track.items() if finding.text == source.text]
        positions = np.linspace(0, len(indices) - 1, REFERENCE_CANDIDATE_COUNT, dtype=int)
        sampled_indices = {indices[position] for position in positions}
        templates = (
            Template(self._images[index], enclose_geometry(track[index].mask_geometry)) for index in sampled_indices
        )
        return max(templates, key=attrgetter("contrast"))

    def _match_frames(self, track: _Track, step: int) -> Iterator[tuple[int, TextFinding]]:
        """Yield the frames past one end of `track` that still show its text, each with the text's position."""
        indices = sorted(track, reverse=step > 0)[:VELOCITY_FRAMES]
        source_index = indices[0]
        source = track[source_index]
        origin = enclose_geometry(source.mask_geometry)
        region = origin
        displacement = _get_center(source) - _get_center(track[indices[-1]])
        is_moving = abs(displacement) > MAX_JITTER * origin.height
        initial_velocity = displacement / abs(source_index - indices[-1]) if is_moving else 0j
        velocity = initial_velocity
        # If another line of its sentence is replaced, the same line belongs to a different sentence.
        sentence_findings = [
            finding
            for finding in self._detections[source_index]
            if (finding.reason, finding.score) == (source.reason, source.score)
        ]
        template = None
        reference = None
        weak_count = 0
        padding_count = 0
        min_reference_correlation = 1.0
        for index in range(source_index + step, len(self._images) if step > 0 else -1, step):
            if self._shot_ids[index] != self._shot_ids[source_index]:
                return
            template = template or Template(self._images[source_index], origin)
            predicted = replace(region, center=region.center + velocity)
            match, correlation = template.find_match(self._images[index], predicted)
            reference = reference or self._select_reference(track, source)
            reference_correlation = reference.find_match(self._images[index], match)[1]
            if index == source_index + step and correlation < STRONG_MATCH and match == origin:
                return  # The text disappeared abruptly, and only its background matches.
            if reference_correlation >= STRONG_MATCH or reference_correlation < min_reference_correlation - MIN_DECAY:
                weak_count = 0
                min_reference_correlation = min(reference_correlation, min_reference_correlation)
            else:
                weak_count += 1
            if correlation >= WEAK_MATCH and weak_count <= MAX_WEAK_FRAMES:
                padding_count = 0
            elif index == source_index + step or padding_count == PADDING_FRAMES:
                return
            else:
                match = predicted
                padding_count += 1
            velocity = match.center - region.center
            region = match
            scale = region.height / origin.height
            offset = region.center - scale * origin.center
            for finding in sentence_findings:
                if finding is source and correlation >= EXACT_MATCH:
                    continue
                moved_geometry = _transform_geometry(finding.mask_geometry, scale, offset)
                if _is_replaced(finding.text, moved_geometry, self._benign_lines[index]):
                    return
            polygon = _transform_geometry(source.polygon, scale, offset)
            mask_geometry = _transform_geometry(source.mask_geometry, scale, offset)
            if reference_correlation < STRONG_MATCH and is_moving:
                # The match may have locked onto the background, so the extrapolated position is covered too.
                extrapolated_offset = initial_velocity * abs(index - source_index)
                mask_geometry = mask_geometry.union(_transform_geometry(source.mask_geometry, 1, extrapolated_offset))
            reason = f"tracked from image {source_index + 1} of the same shot"
            yield index, replace(source, polygon=polygon, mask_geometry=mask_geometry, reason=reason)


def track_findings(images: Tensor, detections: Findings, benign_lines: Sequence[Sequence[OcrLine]]) -> Findings:
    """Return `detections` extended to every frame that shows the same text, with temporally stable masks."""
    if len(images) == 1 or not any(detections):
        return detections
    tracker = _Tracker(images, detections, benign_lines)
    geometries_by_object: dict[TextFinding, dict[int, Geometry]] = defaultdict(dict)
    for index, findings in enumerate(tracker.findings):
        for finding in findings:
            geometries_by_frame = geometries_by_object[tracker.objects[finding]]
            geometry = finding.mask_geometry
            if index in geometries_by_frame:
                geometry = geometry.union(geometries_by_frame[index])
            geometries_by_frame[index] = geometry
    for geometries_by_frame in geometries_by_object.values():
        stable_geometries = _stabilize_geometries(list(geometries_by_frame.values()))
        geometries_by_frame.update(zip(list(geometries_by_frame), stable_geometries, strict=True))
    tracked: Findings = [[] for _ in detections]
    for index, findings in enumerate(tracker.findings):
        reported_objects = set()
        for finding in findings:
            root = tracker.objects[finding]
            if root not in reported_objects or finding in detections[index]:
                reported_objects.add(root)
                tracked[index].append(replace(finding, mask_geometry=geometries_by_object[root][index]))
    return tracked
