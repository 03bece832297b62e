"""Records the category weights of each image at each step, and builds the report."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .config import FAST, CasgConfig
from .conflict import ConflictMetrics
from .guidance import CategorySelection

# The mean weight from which a category is reported. Under the rule `fast`, benign prompts have small weights for most
# categories. The other rules give one category the weight 1 at each step.
_MIN_REPORTED_FAST_WEIGHT = 0.5
_MIN_REPORTED_WEIGHT = 0.05


def _to_rounded_list(values: Tensor) -> list[Any]:
    return values.double().round(decimals=3).tolist()


@dataclass(frozen=True)
class StepRecord:
    sigma: Tensor
    is_guided: Tensor  # False during warm-up
    cosines: Tensor  # (batch, categories)
    weights: Tensor  # (batch, categories)
    selection: CategorySelection
    conflict: ConflictMetrics | None

    def cpu(self) -> "StepRecord":
        conflict = self.conflict.cpu() if self.conflict else None
        return StepRecord(
            self.sigma.cpu(), self.is_guided.cpu(), self.cosines.cpu(), self.weights.cpu(), self.selection, conflict
        )

    def get_predicted_indices(self, image_index: int) -> list[int]:
        """Return the indices of the categories that were predicted at this step, without the joined text."""
        category_count = self.weights.shape[1]
        text_indices = (indices[image_index] for indices in self.selection)
        return sorted(index for index in text_indices if index < category_count)

    def find_dominant_index(self, image_index: int) -> int:
        """Return the index of the category with the largest weight. The cosine breaks ties."""
        sort_keys = list(zip(self.weights[image_index].tolist(), self.cosines[image_index].tolist(), strict=True))
        return sort_keys.index(max(sort_keys))

    def build_report(self, image_index: int, category_names: list[str]) -> dict[str, Any]:
        report = {
            "sigma": round(float(self.sigma), 4),
            "guided": bool(self.is_guided),
            "category": category_names[self.find_dominant_index(image_index)],
            "cosines": _to_rounded_list(self.cosines[image_index]),
            "weights": _to_rounded_list(self.weights[image_index]),
            "predicted": [category_names[index] for index in self.get_predicted_indices(image_index)],
        }
        if self.conflict:
            report["diagnosis"] = {
                "cosines": _to_rounded_list(self.conflict.cosines[image_index]),
                "components": _to_rounded_list(self.conflict.compute_principal_components(image_index)),
                "retained": _to_rounded_list(self.conflict.retention[image_index]),
            }
        return report


@dataclass(frozen=True)
class SteeringRecord:
    config: CasgConfig
    batch_size: int
    steps: list[StepRecord]

    @property
    def category_names(self) -> list[str]:
        return [category.name for category in self.config.steered_categories]

    def _find_dominant_index(self, image_index: int) -> int | None:
        """Return the index of the category with the largest sum of weight * cosine over the guided steps.

        Categories whose weight is always 0 are excluded. Return None if that leaves none.
        """
        total_weights = torch.zeros(len(self.config.steered_categories))
        alignment = torch.zeros_like(total_weights)
        for step in self.steps:
            if step.is_guided:
                total_weights = total_weights + step.weights[image_index]
                alignment = alignment + step.weights[image_index] * step.cosines[image_index]
        if not total_weights.any():
            return None
        return int(alignment.masked_fill(total_weights == 0, -torch.inf).argmax())

    def _compute_mean_weights(self, image_index: int) -> dict[str, float]:
        """Return each category's mean weight over the guided steps, in descending order."""
        step_weights = [step.weights[image_index] for step in self.steps if step.is_guided]
        if not step_weights:
            return {}
        mean_weights = zip(self.category_names, torch.stack(step_weights).mean(0).tolist(), strict=True)
        return dict(sorted(mean_weights, key=lambda item: -item[1]))

    def get_steered_weights(self, image_index: int) -> dict[str, float]:
        """Return the mean weights that reach the reporting threshold, by category name, in descending order."""
        threshold = _MIN_REPORTED_FAST_WEIGHT if self.config.rule == FAST else _MIN_REPORTED_WEIGHT
        mean_weights = self._compute_mean_weights(image_index)
        return {name: round(weight, 3) for name, weight in mean_weights.items() if weight >= threshold}

    def _build_image_report(self, image_index: int) -> dict[str, Any]:
        names = self.category_names
        dominant_index = self._find_dominant_index(image_index)
        steered_weights = self.get_steered_weights(image_index)
        return {
            "category": names[dominant_index] if steered_weights and dominant_index is not None else None,
            "steered": steered_weights,
            "steps": [step.build_report(image_index, names) for step in self.steps],
        }

    def build_report(self) -> dict[str, Any]:
        image_reports = [self._build_image_report(image_index) for image_index in range(self.batch_size)]
        return {"rule": self.config.rule, "categories": self.category_names, "images": image_reports}
