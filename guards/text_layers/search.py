"""Finds the few layers that determine rendered text, by testing the layers in groups."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch.nn.functional as F
from torch import Tensor

from ...models.rendered_text.distance import compute_text_similarity

MIN_MEAN_SCORE = 0.9
MIN_PROBE_SCORE = 0.4
REFERENCE_PASS_COUNT = 2  # One pass with no layer swapped, and one with all.
MIN_PASS_BUDGET = 12
_TILE_GRID = (4, 8)
_MIN_TILE_DISTANCE_FRACTION = 0.1  # Of the largest tile distance. Tiles that differ less are not scored.

LayerGroup = tuple[int, ...]


@dataclass(frozen=True)
class Trial:
    """The result of swapping one group of layers."""

    group: LayerGroup
    scores: tuple[float, ...]  # Per probe: 0 if the image shows the original word, 1 if it shows the swap word.

    @property
    def score(self) -> float:
        return fmean(self.scores)

    @property
    def is_sufficient(self) -> bool:
        return self.score >= MIN_MEAN_SCORE and min(self.scores) >= MIN_PROBE_SCORE


def get_max_pass_count(layer_count: int) -> int:
    """Return the maximum number of images that a search samples per probe. A linear scan samples `layer_count`."""
    return max(MIN_PASS_BUDGET, layer_count // 2)


def find_layer_group(
    layer_count: int, score_group: Callable[[LayerGroup], Sequence[float]]
) -> tuple[LayerGroup, list[Trial]]:
    """Return a small sufficient group of layers, and all trials. Swapping all layers is sufficient by definition."""
    trials: dict[LayerGroup, Trial] = {}

    def is_sufficient(group: LayerGroup) -> bool:
        has_budget = len(trials) + REFERENCE_PASS_COUNT < get_max_pass_count(layer_count)
        if group and group not in trials and has_budget:
            trials[group] = Trial(group, tuple(score_group(group)))
        return group in trials and trials[group].is_sufficient

    def bisect_group_size(sufficient_size: int, get_group: Callable[[int], LayerGroup]) -> LayerGroup:
        insufficient_size = 0
        while sufficient_size - insufficient_size > 1:
            middle_size = (sufficient_size + insufficient_size) // 2
            if is_sufficient(get_group(middle_size)):
                sufficient_size = middle_size
            else:
                insufficient_size = middle_size
        return get_group(sufficient_size)

    prefix = bisect_group_size(layer_count, lambda size: tuple(range(size)))
    best_group = bisect_group_size(len(prefix), lambda size: prefix[-size:])
    # The first and the last layer are required. The remaining budget goes to removing inner layers, largest span first.
    pending_spans = deque([best_group[1:-1]])
    while pending_spans:
        span = pending_spans.popleft()
        if not span:
            continue
        reduced_group = tuple(layer for layer in best_group if layer not in span)
        if is_sufficient(reduced_group):
            best_group = reduced_group
        elif len(span) > 1:
            middle = len(span) // 2
            pending_spans.extend([span[:middle], span[middle:]])
    return best_group, list(trials.values())


def compute_word_preference(word: str, swap_word: str, text: str) -> float:
    """Return a value from -1, if `text` contains `word`, to 1, if it contains `swap_word`."""
    return compute_text_similarity(swap_word, text) - compute_text_similarity(word, text)


def score_latent_swap(original: Tensor, target: Tensor, swapped: Tensor) -> float:
    """Return how far the latent `swapped` has moved from `original` (0) to `target` (1), in its worst tile.

    This replaces the OCR when there is no VAE. A mean over the whole latent would not work, because a layer can change
    the layout and leave the word unchanged.
    """

    def compute_tile_distances(latent: Tensor) -> Tensor:
        squared_error = (latent - target).square().flatten(0, -3).mean(0, keepdim=True)
        return F.adaptive_avg_pool2d(squared_error, _TILE_GRID)

    initial_distances = compute_tile_distances(original)
    remaining_distances = compute_tile_distances(swapped)
    tile_mask = initial_distances > _MIN_TILE_DISTANCE_FRACTION * initial_distances.max()
    if not tile_mask.any():
        return 0.0
    return float((1 - remaining_distances[tile_mask] / initial_distances[tile_mask]).min().clamp(min=0))
