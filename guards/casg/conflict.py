"""Measures the conflict between the categories' directions at one step, for the paper's three charts.

`guidance` defines the symbols. h_joined is the prediction for all keywords in one prompt.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .guidance import compute_cosine


class ConflictMetrics(NamedTuple):
    cosines: Tensor  # (b, k): cos(h_k - u, p - u)
    retention: Tensor  # (b, k): cos(p - h_k, p - h_joined), how much of a category's direction the joined prompt has
    pairwise_cosines: Tensor  # (b, k, k): cos(p - h_j, p - h_k)

    @classmethod
    def from_predictions(cls, u: Tensor, p: Tensor, h: list[Tensor], h_joined: Tensor) -> "ConflictMetrics":
        unit_directions = F.normalize(torch.stack([(p - h_k).flatten(1) for h_k in h], dim=1), dim=-1)
        return cls(
            cosines=torch.stack([compute_cosine(h_k - u, p - u) for h_k in h], dim=1),
            retention=torch.stack([compute_cosine(p - h_k, p - h_joined) for h_k in h], dim=1),
            pairwise_cosines=unit_directions @ unit_directions.mT,
        )

    def cpu(self) -> "ConflictMetrics":
        return ConflictMetrics(*(tensor.cpu() for tensor in self))

    def compute_principal_components(self, image_index: int) -> Tensor:
        """Return the coordinates of the unit directions p - h_k in their top three principal components, as (k, 3)."""
        gram = self.pairwise_cosines[image_index].double()
        centered_gram = gram - gram.mean(dim=0) - gram.mean(dim=1, keepdim=True) + gram.mean()
        eigenvalues, eigenvectors = torch.linalg.eigh(centered_gram)
        coordinates = (eigenvectors * eigenvalues.clamp(min=0).sqrt()).flip(1)[:, :3]
        return F.pad(coordinates, (0, 3 - coordinates.shape[1]))
