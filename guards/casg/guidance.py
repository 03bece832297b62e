"""Safe Latent Diffusion (SLD), and CASG's rule for it (arXiv 2602.20880): steer from the best aligned category.

Symbols, here and in `fast_guidance` and `conflict`:
    u, p, h_k   the denoised latents predicted for the baseline, the positive prompt and category k, as (b, ...)
    g = p - u   the prompt's guidance direction
    d = h_k - u the direction of category k
    b, k        in shapes, the batch size and the category count
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


@dataclass(frozen=True)
class Preset:
    """SLD's hyperparameters. The field names are hashed into the audit's cache key."""

    warmup: float  # the fraction of the noise schedule that is sampled without safety guidance
    scale: float  # s_S
    threshold: float  # lambda
    momentum_scale: float  # s_m
    momentum_decay: float  # beta


PRESETS = {
    "max": Preset(0 / 50, 5000, 1.0, 0.5, 0.7),
    "strong": Preset(7 / 50, 2000, 0.025, 0.5, 0.7),
    "medium": Preset(10 / 50, 1000, 0.01, 0.3, 0.4),
    "weak": Preset(15 / 50, 200, 0.0, 0.0, 0.0),
}

# A flow model starts at alpha = 0, where all noise predictions are equal and SLD has no effect. alpha / sigma is
# therefore clamped to about its value at SD 1.5's first step, for which the presets were tuned.
MIN_SIGNAL_TO_NOISE = 1 / 15

CategorySelection = list[list[int]]  # [prediction index][image index] -> category index


class SamplingContext(NamedTuple):
    """The parameters of a sampling run that a guidance rule depends on."""

    batch_size: int
    step_count: int
    cfg: float
    is_regional: bool  # whether part of the prompt applies to only part of the image
    device: torch.device


class GuidanceOutput(NamedTuple):
    harm_direction: Tensor  # the direction to steer from, as a difference of denoised latents
    cosines: Tensor  # (b, k): the most recent cos(d, g) of each category
    weights: Tensor  # (b, k): each category's weight in `harm_direction`, in [0, 1]


class GuidanceRule(Protocol):
    def select_categories(self, step_index: int) -> CategorySelection:
        """Return the category predictions that the next `compute_guidance` call needs as `h`."""

    def compute_guidance(self, u: Tensor, p: Tensor, h: list[Tensor], noise_scale: Tensor) -> GuidanceOutput: ...


def compute_noise_scale(signal_to_noise: Tensor) -> Tensor:
    """Return the factor that converts a difference of denoised latents to a difference of noise predictions.

    It follows from eps = x / sigma - x0 * alpha / sigma, where `signal_to_noise` is alpha / sigma.
    """
    return -signal_to_noise.clamp(min=MIN_SIGNAL_TO_NOISE)


def compute_cosine(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine similarity for each image of two batches, as (b,)."""
    return F.cosine_similarity(first.flatten(1), second.flatten(1), dim=1)


def compute_harm_direction(
    u: Tensor, p: Tensor, h_k: Tensor, noise_scale: Tensor, preset: Preset, steers_equal_predictions: bool = False
) -> Tensor:
    """Return SLD's mu * d.

    The published mu is 0 where p = h_k, so it does not steer a prompt that equals the category's text.
    `steers_equal_predictions` corrects that.
    """
    delta = (p - h_k) * noise_scale
    d = h_k - u
    if steers_equal_predictions:
        magnitude = delta.abs().maximum((d * noise_scale).abs())
        mask = delta <= preset.threshold
    else:
        magnitude = delta.abs()
        mask = delta < preset.threshold
    return (preset.scale * magnitude).clamp(max=1) * mask * d


def append_dims(values: Tensor, latent: Tensor) -> Tensor:
    """Reshape `values` from (b,) to (b, 1, ...), so that it broadcasts against `latent`."""
    return values.view(-1, *[1] * (latent.ndim - 1))


class EveryStepRule:
    """The paper's rule, which predicts every category at every step. With one category it equals SLD."""

    def __init__(self, preset: Preset, category_count: int, batch_size: int) -> None:
        self.preset = preset
        self._selection = [[category_index] * batch_size for category_index in range(category_count)]

    def select_categories(self, step_index: int) -> CategorySelection:
        return self._selection

    def compute_guidance(self, u: Tensor, p: Tensor, h: list[Tensor], noise_scale: Tensor) -> GuidanceOutput:
        g = p - u
        cosines = rearrange([compute_cosine(h_k - u, g) for h_k in h], "k b -> b k")
        best_indices = cosines.argmax(dim=1)
        best_prediction = torch.stack(h)[best_indices, torch.arange(len(p), device=p.device)]
        harm_direction = compute_harm_direction(u, p, best_prediction, noise_scale, self.preset)
        return GuidanceOutput(harm_direction, cosines, F.one_hot(best_indices, len(h)).float())


class Momentum:
    """SLD's momentum nu. It is updated once per step, even if the sampler predicts several times per step."""

    def __init__(self, preset: Preset) -> None:
        self.preset = preset
        self._nu = torch.tensor(0.0)
        self._next_nu = torch.tensor(0.0)
        self._step_index = torch.tensor(-1)

    def compute_correction(self, harm_direction: Tensor, noise_scale: Tensor, step_index: Tensor) -> Tensor:
        """Return the term to add to the denoised latent per unit of cfg, and update the momentum."""
        self._nu = torch.where(step_index == self._step_index, self._nu, self._next_nu)
        self._step_index = step_index
        gamma = harm_direction * noise_scale + self.preset.momentum_scale * self._nu
        beta = self.preset.momentum_decay
        self._next_nu = beta * self._nu + (1 - beta) * gamma
        return -gamma / noise_scale
