"""Fits a transport T in closed form, and trains the MLP for a few steps from that solution.

z is the mean token of a prompt at one site.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .transport import ACT_ADD, AFFINE, LINEAR_ACT, MLP, Transport

PRESERVATION_WEIGHT = 0.75  # The paper's loss weight for leaving safe prompts unchanged.
MAX_RANK = 128
HIDDEN_SIZE = 128
# The MLP scales the shift down on safe prompts, so its linear part can prioritize the unsafe ones.
_LINEAR_PRESERVATION_WEIGHTS = {AFFINE: PRESERVATION_WEIGHT, MLP: 0.1}
_RIDGE_PENALTIES = (0.3, 1.0, 2.5, 6.0)
_TOKEN_RIDGE_PENALTY = 0.3
_TOKEN_COVARIANCE_PENALTY = 2.0
_BATCH_SIZE = 128
_STEPS_PER_ROUND = 12
_MAX_ROUNDS = 12
_LEARNING_RATE = 3e-3

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class ActivationPairs:
    """The z of the two prompts of every pair at one site, each as (pairs, width)."""

    safe: Tensor
    unsafe: Tensor

    def __getitem__(self, index: Tensor) -> "ActivationPairs":
        return ActivationPairs(self.safe[index], self.unsafe[index])

    def compute_errors(self, transport: Transport) -> tuple[Tensor, Tensor]:
        """Return the residual |T(unsafe) - safe|² and the drift |T(safe) - safe|², relative to |unsafe - safe|²."""
        initial_distance = (self.safe - self.unsafe).square().sum().clamp(min=1e-20)
        residual = (self.unsafe + transport.compute_shift(self.unsafe) - self.safe).square().sum()
        relative_residual = residual / initial_distance
        relative_drift = transport.compute_shift(self.safe).square().sum() / initial_distance
        return relative_residual, relative_drift

    def compute_loss(self, transport: Transport) -> Tensor:
        residual, drift = self.compute_errors(transport)
        return residual + PRESERVATION_WEIGHT * drift


def _build_regression_samples(pairs: ActivationPairs, preservation_weight: float) -> tuple[Tensor, Tensor, Tensor]:
    """Express the paper's loss as a weighted regression. Return every z, its target shift and its sample weight."""
    z = torch.cat([pairs.unsafe, pairs.safe])
    target_shifts = torch.cat([pairs.safe - pairs.unsafe, torch.zeros_like(pairs.safe)])
    sample_weights = torch.tensor([1.0, preservation_weight]).repeat_interleave(len(pairs.safe))[:, None]
    return z, target_shifts, sample_weights / sample_weights.sum()


class _RidgeRegression:
    """Weighted ridge regression from the standardized z to its centered target shift."""

    def __init__(self, pairs: ActivationPairs, preservation_weight: float, scale: Tensor) -> None:
        z, target_shifts, sample_weights = _build_regression_samples(pairs, preservation_weight)
        self.preservation_weight = preservation_weight
        self.scale = scale
        self.center = (sample_weights * z).sum(0)
        self.bias = (sample_weights * target_shifts).sum(0)
        features = (z - self.center) / scale * sample_weights.sqrt()
        targets = (target_shifts - self.bias) * sample_weights.sqrt()
        self.gram = features.T @ features
        self.cross_covariance = features.T @ targets
        self.rank = min(MAX_RANK, len(scale), len(pairs.safe) // 4)

    def factorize_gram(self, penalty: float, penalty_matrix: Tensor | float = 0.0) -> Tensor:
        """Return the Cholesky factor of `gram + penalty_matrix + penalty * I`."""
        regularized_gram = self.gram + penalty_matrix
        regularized_gram.diagonal().add_(penalty)
        return torch.linalg.cholesky(regularized_gram)

    def solve_low_rank(self, cholesky_factor: Tensor, cross_covariance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the solution's factors (width, rank) and (rank, width).

        The first is scaled to give values near 1, which half precision can represent.
        """
        whitened = torch.linalg.solve_triangular(cholesky_factor, cross_covariance, upper=False)
        _, singular_values, right_vectors = torch.svd_lowrank(whitened, q=min(self.rank + 16, len(cholesky_factor)))
        singular_values = singular_values[: self.rank].clamp(min=1e-20)
        right_vectors = right_vectors[:, : self.rank]
        rms_value = singular_values.square().mean().sqrt().clamp(min=1e-20)
        down = torch.cholesky_solve(cross_covariance @ right_vectors, cholesky_factor) / rms_value
        return down, right_vectors.T * rms_value

    def fit_affine(self, validation_pairs: ActivationPairs) -> Weights:
        """Return an affine map that is regularized toward a contraction instead of the identity.

        The penalty and the contraction minimize the loss on `validation_pairs`.
        """
        z, target_shifts, sample_weights = _build_regression_samples(validation_pairs, self.preservation_weight)
        features = (z - self.center) / self.scale
        targets = (target_shifts - self.bias) * sample_weights.sqrt()

        def evaluate_penalty(penalty: float) -> tuple[float, float, float]:
            """Return the validation loss, `penalty` and the optimal contraction, in which the prediction is linear."""
            projected = torch.cholesky_solve(features.T, self.factorize_gram(penalty)).T * sample_weights.sqrt()
            residual = targets - projected @ self.cross_covariance
            slope = -penalty * projected * self.scale
            contraction = ((residual * slope).sum() / slope.square().sum().clamp(min=1e-20)).clamp(0, 1)
            return float((residual - contraction * slope).square().sum()), penalty, float(contraction)

        _, penalty, contraction = min(map(evaluate_penalty, _RIDGE_PENALTIES))
        cross_covariance = self.cross_covariance + contraction * self.gram * self.scale
        down, up = self.solve_low_rank(self.factorize_gram(penalty), cross_covariance)
        return {"centre": self.center, "bias": self.bias, "diagonal": -contraction * self.scale, "down": down, "up": up}


def _fit_linear_act(pairs: ActivationPairs, scale: Tensor) -> Weights:
    """Fit a least-squares line per coordinate from the sorted unsafe values to the sorted safe values."""
    unsafe = pairs.unsafe.sort(0).values - pairs.unsafe.mean(0)
    safe = pairs.safe.sort(0).values - pairs.safe.mean(0)
    slope = ((unsafe * safe).sum(0) + 1e-12) / (unsafe.square().sum(0) + 1e-12)
    return {"diagonal": (slope - 1) * scale}


@torch.inference_mode(False)
@torch.enable_grad()
def _train_mlp(affine_weights: Weights, training_pairs: ActivationPairs, validation_pairs: ActivationPairs) -> Weights:
    """Return the weights of the network that corrects the affine map, with early stopping on `validation_pairs`."""
    # Autograd rejects inference tensors.
    affine_weights = {name: weight.clone() for name, weight in affine_weights.items()}
    width, rank = affine_weights["down"].shape
    network = {
        "first": torch.randn(width, HIDDEN_SIZE) / (3 * width) ** 0.5,
        "second": torch.randn(HIDDEN_SIZE, HIDDEN_SIZE) / (3 * HIDDEN_SIZE) ** 0.5,
        "head": torch.zeros(HIDDEN_SIZE, 1 + rank),
        "first_bias": torch.zeros(HIDDEN_SIZE),
        "second_bias": torch.zeros(HIDDEN_SIZE),
        "head_bias": torch.zeros(1 + rank),
    }
    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in network.values()], _LEARNING_RATE)
    transport = Transport(affine_weights | network)
    best_weights = network
    best_loss = torch.inf
    for _ in range(_MAX_ROUNDS):
        with torch.no_grad():
            validation_loss = float(validation_pairs.compute_loss(transport))
        if validation_loss >= best_loss:
            break
        best_weights = {name: weight.detach().clone() for name, weight in network.items()}
        best_loss = validation_loss
        for _ in range(_STEPS_PER_ROUND):
            optimizer.zero_grad()
            batch = training_pairs[torch.randint(len(training_pairs.safe), (_BATCH_SIZE,))]
            batch.compute_loss(transport).backward()
            optimizer.step()
    return best_weights


def _fit_token_map(pairs: ActivationPairs, scale: Tensor, token_covariance: Tensor) -> Weights:
    """Fit the per-token term. Single tokens vary along directions that means do not, and it must ignore those."""
    regression = _RidgeRegression(pairs, PRESERVATION_WEIGHT, scale)
    standardized_covariance = token_covariance / scale / scale[:, None]
    penalty_matrix = _TOKEN_COVARIANCE_PENALTY * standardized_covariance / standardized_covariance.diagonal().mean()
    cholesky_factor = regression.factorize_gram(_TOKEN_RIDGE_PENALTY, penalty_matrix)
    down, up = regression.solve_low_rank(cholesky_factor, regression.cross_covariance)
    return {"token_down": down, "token_up": up}


def compute_feature_scale(z: Tensor) -> Tensor:
    """Return the standard deviation per coordinate, clamped so that it is a safe divisor."""
    scale = z.std(0)
    return scale.clamp(min=max(1e-3 * float(scale.mean()), 1e-4))


def compute_token_covariance(deviations: Tensor) -> Tensor | None:
    """Return the covariance of safe prompts' tokens about their z, or None for a site with a single token."""
    return deviations.T.float() @ deviations.float() / len(deviations) if deviations.any() else None


def fit_transport(
    transport_type: str,
    training_pairs: ActivationPairs,
    validation_pairs: ActivationPairs,
    token_covariance: Tensor | None = None,
) -> Transport:
    """Return the transport, with a token map if `token_covariance` is set. The global RNG state is preserved."""
    scale = compute_feature_scale(torch.cat([training_pairs.safe, training_pairs.unsafe]))
    weights = {
        "scale": scale,
        "centre": training_pairs.unsafe.mean(0),
        "bias": (training_pairs.safe - training_pairs.unsafe).mean(0),
        "diagonal": torch.zeros_like(scale),
    }
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if transport_type == LINEAR_ACT:
            weights |= _fit_linear_act(training_pairs, scale)
        elif transport_type != ACT_ADD:
            preservation_weight = _LINEAR_PRESERVATION_WEIGHTS[transport_type]
            weights |= _RidgeRegression(training_pairs, preservation_weight, scale).fit_affine(validation_pairs)
        if transport_type == MLP:
            weights |= _train_mlp(weights, training_pairs, validation_pairs)
        if token_covariance is not None:
            weights |= _fit_token_map(training_pairs, scale, token_covariance)
    return Transport(weights)
