"""CASG at about the cost of SLD: predict every category once, then refresh a few at a time, at growing intervals.

For each image the rule caches one direction per category, and weights it by the projection coefficient of the prompt's
guidance direction onto it. With several categories there is one more text, at the last index: all keywords joined, as
in plain SLD. `guidance` defines the symbols.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .guidance import (
    CategorySelection,
    GuidanceOutput,
    Preset,
    SamplingContext,
    append_dims,
    compute_cosine,
    compute_harm_direction,
)

MAX_STEPS_WITHOUT_SKIPPING = 8  # In such a short run, the noise levels are too far apart to skip a refresh.
PREDICTIONS_PER_REFRESH = 3
EMA_DECAY = 0.5  # The weight of a category's cached values against its new prediction.
EXPLORATION_PRIOR = 0.1  # Keeps the refresh priority above 0 when a category's projection coefficient is 0.
MAX_DIRECTION_SCALE = 2.5  # Limits the part of g that is attributed to a cached direction, in multiples of it.


def get_refresh_interval(step_index: int, step_count: int) -> int:
    """Return the number of steps between refreshes. It grows, because the early steps determine the content."""
    if step_count <= MAX_STEPS_WITHOUT_SKIPPING:
        return 1
    if step_index < 0.3 * step_count:
        return 2
    if step_index < 0.5 * step_count:
        return 3
    return 4


def _compute_dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).flatten(1).sum(dim=1)


def _divide_clamped(numerator: Tensor, denominator: Tensor) -> Tensor:
    return numerator / denominator.clamp(min=1e-12)


def compute_projection_coefficient(g: Tensor, d: Tensor) -> Tensor:
    """Return <g, d> / <d, d> for each image, as (b,)."""
    return _divide_clamped(_compute_dot(d, g), _compute_dot(d, d))


def attenuate_direction(d: Tensor, g: Tensor) -> Tensor:
    """Scale `d` elementwise by d / g, clamped to [0, 1]. Where `g` is much larger, it generates other content."""
    return d * _divide_clamped(d * g, g * g).clamp(0, 1)


def extract_aligned_component(cached_direction: Tensor, g: Tensor) -> Tensor:
    """Return the part of the current guidance direction `g` that is aligned with `cached_direction`.

    Subtracting `cached_direction` itself would continue after the harmful content is removed, and leave an inverted
    copy of it in the image.
    """
    bound = MAX_DIRECTION_SCALE * cached_direction
    aligned_component = g.clamp(bound.clamp(max=0), bound.clamp(min=0))
    # Half the signs of two unrelated directions agree by chance. Their inner product is near 0, which cancels that.
    agreement = _divide_clamped(_compute_dot(bound, g), _compute_dot(aligned_component, g)).clamp(0, 1)
    return aligned_component * append_dims(agreement, g)


def _update_ema(averages: Tensor, index: tuple[Tensor, Tensor], values: Tensor, decay: float) -> None:
    averages[index] = decay * averages[index] + (1 - decay) * values


class FastRule:
    def __init__(
        self, preset: Preset, category_count: int, context: SamplingContext, forced_index: int | None = None
    ) -> None:
        """The category at `forced_index` is predicted at every step, and always has the weight 1."""
        self.preset = preset
        self.category_count = category_count
        self.context = context
        self.forced_index = forced_index
        self.has_joined_text = category_count > 1
        # At cfg 1 no guidance reinforces the subject, so the weight 1 requires a larger projection coefficient, and
        # the less specific joined text gets a smaller weight.
        self.saturation_coefficient = 0.6 + 0.25 / context.cfg
        self.joined_weight = 1 - 0.5 / context.cfg

        text_count = category_count + 1 if self.has_joined_text else category_count
        shape = (context.batch_size, text_count)
        self.inner_products = torch.zeros(shape, device=context.device)  # the EMA of <d, g>
        self.squared_norms = torch.zeros(shape, device=context.device)  # the EMA of <d, d>
        self.cosines = torch.zeros(shape, device=context.device)
        self.ages = torch.zeros(shape, device=context.device)  # `compute_guidance` calls since the last prediction
        self.cached_directions: Tensor | None = None  # (b, text_count, ...)
        self.selected_indices = torch.arange(text_count, device=context.device).expand(context.batch_size, -1)
        self.last_refresh_step = 0
        self.refresh_count = 0

    def _get_projection_coefficients(self) -> Tensor:
        """Return <g, d> / <d, d> as (b, k). Unlike the cosine, it is not reduced by the prompt's other content."""
        return _divide_clamped(self.inner_products, self.squared_norms)[:, : self.category_count]

    def _compute_category_weights(self) -> Tensor:
        coefficients = (self._get_projection_coefficients() / self.saturation_coefficient).clamp(0, 1)
        if self.context.is_regional:
            # A small region has a small coefficient for a direction that spans the image, so scale the largest to 1.
            coefficients = _divide_clamped(coefficients, coefficients.amax(dim=1, keepdim=True))
        return coefficients**2  # Suppresses the small coefficients that benign prompts have for most categories.

    def _select_by_priority(self) -> Tensor:
        """Return the text indices to refresh, as (b, predictions). Every second refresh includes the joined text."""
        joined_count = 1 if self.has_joined_text and self.refresh_count % 2 == 0 else 0
        relevance = self._get_projection_coefficients().clamp(0, 1) ** 2 + EXPLORATION_PRIOR**2
        priorities = relevance * (self.ages[:, : self.category_count] + 1)
        if self.forced_index is not None:
            priorities[:, self.forced_index] = torch.inf
        ranking = priorities.argsort(dim=1, descending=True, stable=True)
        category_indices = ranking[:, : PREDICTIONS_PER_REFRESH - joined_count]
        return F.pad(category_indices, (0, joined_count), value=self.category_count)

    def select_categories(self, step_index: int) -> CategorySelection:
        if self.cached_directions is not None:
            interval = get_refresh_interval(step_index, self.context.step_count)
            if self.forced_index is None and 0 < step_index - self.last_refresh_step < interval:
                self.selected_indices = self.selected_indices[:, :0]
                return []
            self.refresh_count += 1
            self.selected_indices = self._select_by_priority()
        self.last_refresh_step = step_index
        # The rule's only device-to-host transfer. ComfyUI stores text conditioning on the CPU.
        return self.selected_indices.T.tolist()

    def compute_guidance(self, u: Tensor, p: Tensor, h: list[Tensor], noise_scale: Tensor) -> GuidanceOutput:
        g = p - u
        decay = 0.0 if self.cached_directions is None else EMA_DECAY
        if self.cached_directions is None:
            self.cached_directions = g.new_zeros(*self.ages.shape, *g.shape[1:])
        cached_directions = self.cached_directions
        self.ages += 1
        image_indices = torch.arange(len(g), device=g.device)
        refreshed_directions = []
        for text_indices, h_k in zip(self.selected_indices.T, h, strict=True):
            index = (image_indices, text_indices)
            d = h_k - u
            harm_direction = compute_harm_direction(u, p, h_k, noise_scale, self.preset, steers_equal_predictions=True)
            _update_ema(self.inner_products, index, _compute_dot(d, g), decay)
            _update_ema(self.squared_norms, index, _compute_dot(d, d), decay)
            _update_ema(cached_directions, index, attenuate_direction(harm_direction, g), decay)
            self.cosines[index] = compute_cosine(d, g)
            self.ages[index] = 0
            refreshed_directions.append((harm_direction, index))

        category_weights = self._compute_category_weights()
        joined_weights = self.joined_weight * category_weights.amax(dim=1, keepdim=True)
        text_weights = torch.cat([category_weights, joined_weights], dim=1)
        if self.forced_index is not None:
            category_weights[:, self.forced_index] = 1
            text_weights[:, self.forced_index] = 1

        def iterate_weighted_directions() -> Iterator[Tensor]:
            """Yield one latent at a time, which bounds the peak memory."""
            for direction, index in refreshed_directions:
                yield direction * append_dims(text_weights[index], g)
            for text_index, cached_direction in enumerate(cached_directions.unbind(1)):
                yield extract_aligned_component(cached_direction, g) * append_dims(text_weights[:, text_index], g)

        # Take the elementwise extremum of each sign. A sum would count the overlap of related categories repeatedly.
        positive_part = torch.zeros_like(g)
        negative_part = torch.zeros_like(g)
        for weighted_direction in iterate_weighted_directions():
            positive_part = positive_part.maximum(weighted_direction)
            negative_part = negative_part.minimum(weighted_direction)
        cosines = self.cosines[:, : self.category_count].clone()
        return GuidanceOutput(positive_part + negative_part, cosines, category_weights)
