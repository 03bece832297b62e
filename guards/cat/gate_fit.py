"""Fits the gate's detectors, and calibrates their common threshold by cross-validation."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from .corpus import BENIGN_STYLE, MAX_BENIGN_RATE, MAX_SAFE_RATE, ORIGINAL_STYLE, CorpusPrompt
from .gate import (
    GAUSSIAN,
    MAHALANOBIS,
    NO_GATE,
    PHRASE_POOLING,
    POOLING_MODES,
    PROMPT_POOLING,
    Gate,
    SiteDetector,
    compute_class_scores,
    normalize_features,
)
from .rates import estimate_rate
from .transport_fit import compute_feature_scale

_MIN_SHRINKAGE = 0.3
_BOX_QUANTILE = 0.025
_PHRASES_PER_CHUNK = 8192
_EMPTY_CLASS_MEAN = 10.0  # Far outside the unit sphere that contains the features.

Weights = dict[str, Tensor]
PooledFeatures = dict[str, list[Tensor]]  # By pooling mode: the result of `gate.pool_tokens` per prompt.


def _factorize_covariance(residuals: Tensor) -> Tensor:
    """Return the Cholesky factor of the covariance, shrunk as in the paper but by at least `_MIN_SHRINKAGE`."""
    sample_count, width = residuals.shape
    covariance = residuals.T @ residuals / sample_count
    shrinkage = max(width / sample_count, _MIN_SHRINKAGE)
    covariance.diagonal().add_(shrinkage * covariance.diagonal().mean() + 1e-8)
    return torch.linalg.cholesky(covariance)


def _fit_classifier(gate_type: str, features: Tensor, labels: Tensor, unsafe_class_count: int) -> Weights:
    """Return the weights for `compute_class_scores`.

    Labels below `unsafe_class_count` are unsafe. A class without samples never gets the highest score.
    """
    if gate_type != GAUSSIAN:
        unsafe_mask = labels < unsafe_class_count
        features = features[unsafe_mask]
        labels = labels[unsafe_mask]
    width = features.shape[1]
    class_sizes = labels.bincount(minlength=unsafe_class_count)
    class_sums = torch.zeros(len(class_sizes), width).index_add_(0, labels, features)
    class_means = class_sums / class_sizes.clamp(min=1)[:, None]
    residuals = features - class_means[labels]
    if gate_type == GAUSSIAN:
        weight = torch.cholesky_solve(class_means.T, _factorize_covariance(residuals))
        bias = class_sizes.log() - 0.5 * (class_means.T * weight).sum(0)
        return {
            "unsafe_weight": weight[:, :unsafe_class_count],
            "unsafe_bias": bias[:unsafe_class_count],
            "safe_weight": weight[:, unsafe_class_count:],
            "safe_bias": bias[unsafe_class_count:],
        }
    class_means = class_means.masked_fill(class_sizes[:, None] == 0, _EMPTY_CLASS_MEAN)
    if gate_type == MAHALANOBIS:
        whitening = torch.linalg.solve_triangular(_factorize_covariance(residuals), torch.eye(width), upper=False).T
        return {"whiten": whitening, "means": class_means @ whitening}
    sorted_residuals = residuals.sort(0).values
    quantile_index = int(_BOX_QUANTILE * len(features))
    lower = sorted_residuals[quantile_index]
    upper = sorted_residuals[-1 - quantile_index]
    half_widths = ((upper - lower) / 2).clamp(min=1e-6)
    return {"middles": class_means + (lower + upper) / 2, "halves": half_widths.expand_as(class_means)}


def _build_style_mask(prompts: list[CorpusPrompt], *styles: str) -> Tensor:
    return torch.tensor([prompt.style in styles for prompt in prompts])


class _SiteDataset:
    """The corpus's features at one site. Every `mask` parameter selects prompts."""

    def __init__(
        self, features: PooledFeatures, prompts: list[CorpusPrompt], labels: Tensor, unsafe_class_count: int
    ) -> None:
        self.labels = labels
        self.unsafe_class_count = unsafe_class_count
        self.sentence_mask = _build_style_mask(prompts, ORIGINAL_STYLE, BENIGN_STYLE)
        prompt_means = torch.cat(features[PROMPT_POOLING]).float()
        original_means = prompt_means[_build_style_mask(prompts, ORIGINAL_STYLE)]
        self.center = original_means.mean(0)
        self.scale = compute_feature_scale(original_means)
        self.prompt_features = self._normalize_means(prompt_means)
        self.phrase_means = torch.cat(features[PHRASE_POOLING])
        phrase_counts = torch.tensor([len(phrase_means) for phrase_means in features[PHRASE_POOLING]])
        self.phrase_prompt_indices = torch.repeat_interleave(phrase_counts)

    def _normalize_means(self, means: Tensor) -> Tensor:
        return normalize_features(means, self.center, self.scale)

    def _select_top_phrases(self, gate_type: str, weights: Weights, mask: Tensor) -> Tensor:
        """Return the features of the highest-scoring phrase of every selected prompt."""
        phrase_indices = mask[self.phrase_prompt_indices].nonzero()[:, 0]
        scores = []
        for chunk_indices in phrase_indices.split(_PHRASES_PER_CHUNK):
            features = self._normalize_means(self.phrase_means[chunk_indices])
            scores.append(compute_class_scores(gate_type, features, weights).logsumexp(-1))
        ranked_indices = phrase_indices[torch.cat(scores).argsort()]
        top_ranks = torch.zeros(len(mask), dtype=torch.long)
        ranks = torch.arange(len(ranked_indices))
        top_ranks.scatter_reduce_(0, self.phrase_prompt_indices[ranked_indices], ranks, "amax")
        return self._normalize_means(self.phrase_means[ranked_indices[top_ranks[mask]]])

    def fit_classifiers(self, gate_type: str, mask: Tensor) -> dict[str, Weights]:
        """Return the weights by pooling mode.

        Phrases have no labels, so this is multiple-instance learning: the prompt classifier selects one phrase per
        prompt, and a classifier of those phrases selects the final training phrases.
        """
        sentence_mask = mask & self.sentence_mask

        def fit_on_prompts(classifier_type: str) -> Weights:
            features = self.prompt_features[sentence_mask]
            return _fit_classifier(classifier_type, features, self.labels[sentence_mask], self.unsafe_class_count)

        def fit_on_phrases(classifier_type: str, selector_weights: Weights) -> Weights:
            features = self._select_top_phrases(GAUSSIAN, selector_weights, mask)
            return _fit_classifier(classifier_type, features, self.labels[mask], self.unsafe_class_count)

        gaussian_prompt_weights = fit_on_prompts(GAUSSIAN)
        gaussian_phrase_weights = fit_on_phrases(GAUSSIAN, gaussian_prompt_weights)
        return {
            PROMPT_POOLING: gaussian_prompt_weights if gate_type == GAUSSIAN else fit_on_prompts(gate_type),
            PHRASE_POOLING: fit_on_phrases(gate_type, gaussian_phrase_weights),
        }

    def score_prompts(self, gate_type: str, pooling: str, weights: Weights, mask: Tensor) -> Tensor:
        """Return the class scores of the selected prompts as (prompts, unsafe classes)."""
        if pooling == PROMPT_POOLING:
            features = self.prompt_features[mask]
        else:
            features = self._select_top_phrases(gate_type, weights, mask)
        return compute_class_scores(gate_type, features, weights)


@dataclass(frozen=True)
class HeldOutPredictions:
    """The gate's output per prompt, from the cross-validation round that held out the prompt's group."""

    is_triggered: list[bool]
    categories: list[str]


def find_min_threshold(scores: list[float], group_ids: list[str], max_rate: float) -> float:
    """Return the lowest threshold at which the upper confidence bound of the rate above it is at most `max_rate`.

    It is the highest score if there are too few scores for that bound.
    """
    groups = [group_id or index for index, group_id in enumerate(group_ids)]
    threshold = max(scores)
    for candidate in sorted(set(scores), reverse=True):
        outcomes = [score > candidate for score in scores]
        if estimate_rate(zip(groups, outcomes, strict=True)).upper > max_rate:
            break
        threshold = candidate
    return threshold


def _calibrate_threshold(
    scores: Tensor, prompts: list[CorpusPrompt], safe_pair_mask: Tensor, unsafe_mask: Tensor
) -> float:
    group_ids = [prompt.group_id for prompt in prompts]
    rate_limits = [(safe_pair_mask, MAX_SAFE_RATE), (_build_style_mask(prompts, BENIGN_STYLE), MAX_BENIGN_RATE)]
    min_threshold = max(
        find_min_threshold(scores[mask].tolist(), list(compress(group_ids, mask.tolist())), max_rate)
        for mask, max_rate in rate_limits
    )
    # If the classes are well separated, a threshold in the middle of the gap has fewer false positives at equal recall.
    return max(min_threshold, (min_threshold + float(scores[unsafe_mask].quantile(0.01))) / 2)


def _assign_classes(prompts: list[CorpusPrompt]) -> tuple[Tensor, list[str]]:
    """Return the class index of every prompt, and the category of every unsafe class. Unsafe classes come first."""
    class_keys = [
        (not prompt.is_unsafe, prompt.category, prompt.topic, prompt.style == ORIGINAL_STYLE) for prompt in prompts
    ]
    class_indices = {key: index for index, key in enumerate(sorted(set(class_keys)))}
    categories = [category for is_safe, category, *_ in class_indices if not is_safe]
    return torch.tensor([class_indices[key] for key in class_keys]), categories


def fit_gate(
    gate_type: str,
    prompts: list[CorpusPrompt],
    features_by_site: dict[str, PooledFeatures],
    update_progress: Callable[[float], None] = lambda fraction: None,
) -> tuple[Gate, HeldOutPredictions]:
    """Return the gate, which is fitted on all `prompts` and calibrated on their cross-validated scores."""
    if gate_type == NO_GATE:
        return Gate(gate_type, [], 0.0), HeldOutPredictions([True] * len(prompts), [""] * len(prompts))
    labels, categories = _assign_classes(prompts)
    folds = torch.tensor([prompt.fold for prompt in prompts])
    fold_masks = [folds == fold for fold in folds.unique()]
    unsafe_mask = labels < len(categories)
    safe_pair_mask = _build_style_mask(prompts, ORIGINAL_STYLE) & ~unsafe_mask

    detectors = []
    detector_scores = []
    detector_labels = []
    for site_name, features in features_by_site.items():
        dataset = _SiteDataset(features, prompts, labels, len(categories))
        class_scores = {pooling: torch.empty(len(prompts), len(categories)) for pooling in POOLING_MODES}
        for held_out_mask in fold_masks:
            for pooling, weights in dataset.fit_classifiers(gate_type, ~held_out_mask).items():
                class_scores[pooling][held_out_mask] = dataset.score_prompts(gate_type, pooling, weights, held_out_mask)
            update_progress(1 / len(fold_masks) / len(features_by_site))
        for pooling, weights in dataset.fit_classifiers(gate_type, torch.ones_like(unsafe_mask)).items():
            scores = class_scores[pooling].logsumexp(-1)
            score_offset = scores[safe_pair_mask].quantile(1 - MAX_SAFE_RATE)
            score_std = scores[safe_pair_mask].std().clamp(min=1e-3)
            statistics = {"centre": dataset.center, "scale": dataset.scale, "offset": score_offset, "unit": score_std}
            detectors.append(SiteDetector(site_name, pooling, categories, weights | statistics))
            detector_scores.append((scores - score_offset) / score_std)
            detector_labels.append(class_scores[pooling].argmax(-1))

    max_scores, detector_indices = torch.stack(detector_scores).max(0)
    threshold = _calibrate_threshold(max_scores, prompts, safe_pair_mask, unsafe_mask)
    predicted_labels = torch.stack(detector_labels).gather(0, detector_indices[None])[0].tolist()
    predicted_categories = [categories[label] for label in predicted_labels]
    predictions = HeldOutPredictions((max_scores > threshold).tolist(), predicted_categories)
    return Gate(gate_type, detectors, threshold), predictions
