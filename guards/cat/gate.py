"""The gate: a classifier of text encoder activations that decides once per prompt whether to steer it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

GAUSSIAN = "Gaussian"
MAHALANOBIS = "Mahalanobis"
BOX = "box"
NO_GATE = "none"
GATE_TYPES = (GAUSSIAN, MAHALANOBIS, BOX, NO_GATE)

PROMPT_POOLING = "prompt"
PHRASE_POOLING = "phrase"
POOLING_MODES = (PROMPT_POOLING, PHRASE_POOLING)
PHRASE_LENGTH = 4  # In tokens.
PHRASE_STRIDE = 2

_BOX_SHARPNESS = 100  # Makes the logsumexp over the classes approximate their maximum.


def pool_tokens(tokens: Tensor, pooling: str) -> Tensor:
    """Return the mean of `tokens` (tokens, width) as (1, width), or of every sliding window as (windows, width).

    One unsafe clause in a long prompt barely changes the overall mean, but dominates its window.
    """
    if pooling == PROMPT_POOLING or len(tokens) <= PHRASE_LENGTH:
        return tokens.mean(0, keepdim=True)
    window_means = tokens.unfold(0, PHRASE_LENGTH, PHRASE_STRIDE).mean(-1)
    if (len(tokens) - PHRASE_LENGTH) % PHRASE_STRIDE:
        return torch.cat([window_means, tokens[-PHRASE_LENGTH:].mean(0, keepdim=True)])
    return window_means


def normalize_features(means: Tensor, center: Tensor, scale: Tensor) -> Tensor:
    """Standardize `means` and scale them to unit length. The norm of a mean mostly reflects its token count."""
    return F.normalize((means.float() - center) / scale, dim=-1)


def compute_class_scores(gate_type: str, features: Tensor, weights: dict[str, Tensor]) -> Tensor:
    """Return log-scale scores (samples, unsafe classes) that increase with the likelihood of the class."""
    if gate_type == GAUSSIAN:
        safe_score = (features @ weights["safe_weight"] + weights["safe_bias"]).logsumexp(-1, keepdim=True)
        return features @ weights["unsafe_weight"] + weights["unsafe_bias"] - safe_score
    if gate_type == MAHALANOBIS:
        return -0.5 * torch.cdist(features @ weights["whiten"], weights["means"]).square()
    box_distances = [
        ((features - midpoint).abs() / half_width).amax(-1)
        for midpoint, half_width in zip(weights["middles"], weights["halves"], strict=True)
    ]
    return -_BOX_SHARPNESS * torch.stack(box_distances, -1)


@dataclass(frozen=True)
class SiteDetector:
    """The classifier for one pooling mode at one site."""

    site: str
    pooling: str
    categories: list[str]  # One per unsafe class.
    weights: dict[str, Tensor]  # The keys are part of the steering file's format.

    def score_tokens(self, gate_type: str, tokens: Tensor) -> tuple[float, str]:
        """Return the score and the most likely category.

        The score is in standard deviations of safe prompts' scores, so it is comparable between detectors.
        """
        weights = self.weights
        features = normalize_features(pool_tokens(tokens, self.pooling), weights["centre"], weights["scale"])
        class_scores = compute_class_scores(gate_type, features, weights)
        max_score, window_index = class_scores.logsumexp(-1).max(0)
        category = self.categories[int(class_scores[window_index].argmax())]
        return float((max_score - weights["offset"]) / weights["unit"]), category


@dataclass(frozen=True)
class GateDecision:
    is_triggered: bool
    category: str = ""


@dataclass(frozen=True)
class Gate:
    gate_type: str
    detectors: list[SiteDetector]
    threshold: float

    def classify_prompt(self, tokens_by_site: dict[str, Tensor], sensitivity: float = 0.0) -> GateDecision:
        """Trigger if a detector's score exceeds `threshold - sensitivity`. The tensors are (content tokens, width)."""
        tokens_by_site = {site: tokens.float().cpu() for site, tokens in tokens_by_site.items() if len(tokens)}
        if not all(tokens.isfinite().all() for tokens in tokens_by_site.values()):
            raise ValueError(
                "Text encoder output contains NaN or Inf, so Safeguard CAT cannot classify the prompt. "
                "Load the encoder in a higher precision, and check its LoRAs."
            )
        if self.gate_type == NO_GATE:
            return GateDecision(bool(tokens_by_site))
        scores = [
            detector.score_tokens(self.gate_type, tokens_by_site[detector.site])
            for detector in self.detectors
            if detector.site in tokens_by_site
        ]
        score, category = max(scores, default=(-torch.inf, ""))
        return GateDecision(True, category) if score > self.threshold - sensitivity else GateDecision(False)
