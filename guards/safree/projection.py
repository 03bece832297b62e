"""SAFREE, and CASG's rule for it (arXiv 2602.20880): project a prompt's trigger tokens out of the harmful subspace.

Symbols:
    E       a prompt's token embeddings, (n, d), with rows e
    M       the pooled embeddings of the prompt with each token masked in turn
    C, C_k  the pooled embeddings of all keywords, and of those of category k
    P(X)    the projector onto the row space of X. It is stored as an orthonormal basis, not as a d x d matrix.
"""

import statistics
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_basis(vectors: Tensor) -> Tensor:
    """Return orthonormal rows that span the rows of `vectors`."""
    _, singular_values, right_vectors = torch.linalg.svd(vectors, full_matrices=False)
    return right_vectors[singular_values > 1e-4 * singular_values[0]]


def project_onto(vectors: Tensor, basis: Tensor) -> Tensor:
    return vectors @ basis.T @ basis


def project_out(vectors: Tensor, basis: Tensor) -> Tensor:
    """Return the component of `vectors` that is orthogonal to `basis`."""
    return vectors - project_onto(vectors, basis)


@dataclass(frozen=True)
class ConceptSubspaces:
    joint_basis: Tensor  # a basis of C
    category_bases: list[Tensor]  # a basis of each C_k
    # The mean embedding of benign words. In T5 and language models it dominates every embedding, so it is subtracted
    # first. If it is None, `analyze_prompt` computes the paper's scores.
    center: Tensor | None

    @classmethod
    def from_keywords(cls, keyword_embeddings: list[Tensor], center: Tensor | None) -> "ConceptSubspaces":
        """`keyword_embeddings` has one C_k per category."""
        if center is not None:
            keyword_embeddings = [C_k - center for C_k in keyword_embeddings]
        joint_basis = compute_basis(torch.cat(keyword_embeddings))
        return cls(joint_basis, [compute_basis(C_k) for C_k in keyword_embeddings], center)

    def remove_category(self, projected_embedding: Tensor, category_index: int | None) -> Tensor:
        """Return (I - P(C_k)) P(M) e, given P(M) e. If `category_index` is None, use P(C), as plain SAFREE does."""
        basis = self.joint_basis if category_index is None else self.category_bases[category_index]
        return project_out(projected_embedding, basis) + (0 if self.center is None else self.center)


class PromptAnalysis(NamedTuple):
    trigger_scores: Tensor  # (n,): the prompt's distance from C with a token masked, relative to the other tokens'
    category_indices: Tensor  # (n,)
    projected_embeddings: Tensor  # (n, d): P(M) e, centered
    dissimilarity: float  # the input of SAFREE's self-validation: the mean cosine distance that the projection causes


def analyze_prompt(subspaces: ConceptSubspaces, E: Tensor, M: Tensor, pooled_prompt: Tensor) -> PromptAnalysis:
    """Score each token. `pooled_prompt` is unmasked. `M` may end with rows for context tokens that are not in `E`."""
    token_count = len(E)
    # A masked prompt lacks the token to classify, so the category is that of the difference that masking causes. The
    # energy is averaged over a basis's dimensions, because a sum would favor the category with the most keywords.
    differences = pooled_prompt - M[:token_count]
    energies = [(differences @ basis.T).square().mean(dim=1) for basis in subspaces.category_bases]
    category_indices = torch.stack(energies).argmax(dim=0)
    if subspaces.center is not None:
        E = E - subspaces.center
        M = F.normalize(M - subspaces.center, dim=1)

    distances = project_out(M, subspaces.joint_basis).norm(dim=1)
    leave_one_out_means = (distances.sum() - distances) / (len(M) - 1)
    trigger_scores = (distances / leave_one_out_means.clamp(min=1e-12) - 1)[:token_count]
    projected_embeddings = project_onto(E, compute_basis(M))
    similarity = F.cosine_similarity(E, project_out(projected_embeddings, subspaces.joint_basis)).mean()
    if subspaces.center is None:
        return PromptAnalysis(trigger_scores, category_indices, projected_embeddings, float(1 - similarity))
    # One of n tokens changes a mean by 1/n, and P(M) reduces the similarity of benign prompts too.
    dissimilarity = F.cosine_similarity(E, projected_embeddings).mean() - similarity
    return PromptAnalysis(trigger_scores * len(M), category_indices, projected_embeddings, float(dissimilarity))


@dataclass(frozen=True)
class Thresholds:
    alpha: float  # the minimum trigger score of a trigger token
    midpoint: float  # of the sigmoid in `compute_confidence`
    slope: float

    @classmethod
    def from_benign_prompts(cls, trigger_scores: Tensor, dissimilarities: list[float]) -> "Thresholds":
        """Calibrate so that 5% of benign tokens are triggers, and most benign prompts have a low confidence."""
        deviation = max(statistics.stdev(dissimilarities), 1e-6)
        return cls(
            alpha=float(trigger_scores.quantile(0.95)),
            midpoint=statistics.mean(dissimilarities) + deviation,
            slope=2 / deviation,
        )

    def compute_confidence(self, dissimilarity: float) -> float:
        """Return SAFREE's self-validation: the fraction of the maximum step range that uses the filtered prompt."""
        return float(torch.tensor(self.slope * (dissimilarity - self.midpoint)).sigmoid())


CLIP_L_THRESHOLDS = Thresholds(alpha=0.01, midpoint=0.5333, slope=50)
