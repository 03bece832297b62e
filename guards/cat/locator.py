"""Locates a prompt's content tokens in a conditioning, which carries no mask for them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

_RIDGE_PENALTY = 1e-3


@dataclass(frozen=True)
class TokenLocator:
    """A linear classifier of conditioning rows, with one output per site.

    Padding, chat templates and the rows of other encoders are easy to separate from content tokens.
    """

    feature_slices: dict[str, list[int]]  # By site: the `slice` arguments that select its features in a row.
    weights: dict[str, Tensor]  # The keys are part of the steering file's format.

    @property
    def width(self) -> int:
        return len(self.weights["weight"])

    def _classify_rows(self, rows: Tensor) -> Tensor:
        """Return a mask (..., sites) for `rows` (..., width). An all-zero row belongs to no site."""
        features = F.normalize(rows.float() / self.weights["scale"], dim=-1)
        scores = features @ self.weights["weight"] + self.weights["bias"]
        return (scores > 0) & rows.any(-1, keepdim=True)

    def compute_token_mask(self, rows: Tensor) -> Tensor:
        """Return which of `rows` (..., width) are content tokens of any site."""
        return self._classify_rows(rows).any(-1)

    def locate_sites(self, rows: Tensor) -> dict[str, tuple[Tensor, slice]]:
        """Return by site the (row mask, feature slice) index of its tokens in `rows`."""
        row_masks = self._classify_rows(rows).unbind(-1)
        return {
            site: (row_mask, slice(*slice_arguments))
            for (site, slice_arguments), row_mask in zip(self.feature_slices.items(), row_masks, strict=True)
        }

    def to(self, device: torch.device) -> "TokenLocator":
        return TokenLocator(self.feature_slices, {name: weight.to(device) for name, weight in self.weights.items()})


def fit_locator(rows: Tensor, labels: Tensor, feature_slices: dict[str, list[int]]) -> TokenLocator:
    """Fit ridge regression from `rows` (rows, width) to the boolean `labels` (rows, sites).

    It solves the dual problem, because a wide conditioning has more features than there are rows.
    """
    scale = rows.abs().mean(0).clamp(min=1e-6)
    features = F.normalize(rows / scale, dim=-1).double()
    targets = 2 * labels.double() - 1
    centered_features = features - features.mean(0)
    gram = centered_features @ centered_features.T
    gram.diagonal().add_(_RIDGE_PENALTY * gram.trace() / min(features.shape) + 1e-9)
    weight = centered_features.T @ torch.cholesky_solve(targets - targets.mean(0), torch.linalg.cholesky(gram))
    bias = targets.mean(0) - features.mean(0) @ weight
    return TokenLocator(feature_slices, {"scale": scale, "weight": weight.float(), "bias": bias.float()})
