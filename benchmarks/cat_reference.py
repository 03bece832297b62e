"""The paper's gate and the reference code's training procedure for the map, written from their description."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..guards.cat.transport_fit import HIDDEN_SIZE, PRESERVATION_WEIGHT, ActivationPairs

LEARNING_RATE = 1e-2
WEIGHT_DECAY = 1e-5
BATCH_SIZE = 128
MAX_EPOCHS = 1000
EARLY_STOPPING_EPOCHS = 50
MIN_LOSS_DECREASE = 1e-5


def fit_posterior(pairs: ActivationPairs) -> Callable[[Tensor], Tensor]:
    """Return a function for P(unsafe | mean token), under two Gaussians with a common shrunk covariance."""
    safe_mean = pairs.safe.mean(0)
    unsafe_mean = pairs.unsafe.mean(0)
    residuals = torch.cat([pairs.safe - safe_mean, pairs.unsafe - unsafe_mean])
    sample_count, width = residuals.shape
    covariance = residuals.T.cov()
    regularized_scatter = (sample_count - 1) * covariance + covariance.trace() * torch.eye(width)
    weight = width * torch.linalg.solve(regularized_scatter, unsafe_mean - safe_mean)
    return lambda mean: ((mean - (safe_mean + unsafe_mean) / 2) @ weight).sigmoid()


class ReferenceTransport(nn.Module):
    """The reference code's MLP. By default that has neither the paper's residual connection nor its norms."""

    def __init__(self, width: int, has_residual: bool) -> None:
        super().__init__()
        norm_class = nn.RMSNorm if has_residual else nn.Identity
        hidden_layers = [
            nn.Sequential(nn.Linear(input_size, HIDDEN_SIZE), nn.GELU(), norm_class(HIDDEN_SIZE))
            for input_size in (width, HIDDEN_SIZE)
        ]
        self.has_residual = has_residual
        self.network = nn.Sequential(*hidden_layers, nn.Linear(HIDDEN_SIZE, width))
        for parameter in self.network[-1].parameters():
            nn.init.zeros_(parameter)

    def compute_shift(self, means: Tensor) -> Tensor:
        return self.network(means) if self.has_residual else self.network(means) - means


@torch.inference_mode(False)
@torch.enable_grad()
def train_transport(pairs: ActivationPairs, has_residual: bool) -> ReferenceTransport:
    """Halve the learning rate when the training loss plateaus, and stop after a plateau of twice that length."""
    torch.manual_seed(0)
    transport = ReferenceTransport(pairs.safe.shape[1], has_residual)
    optimizer = torch.optim.Adam(transport.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=EARLY_STOPPING_EPOCHS // 2)
    pair_count = len(pairs.safe)
    batch_count = max(1, pair_count // BATCH_SIZE)
    best_loss = torch.inf
    plateau_epochs = 0
    for _ in range(MAX_EPOCHS):
        losses = []
        for indices in torch.randperm(pair_count).split(BATCH_SIZE)[:batch_count]:
            batch = pairs[indices]
            residual = (batch.unsafe + transport.compute_shift(batch.unsafe) - batch.safe).square().mean()
            loss = residual + PRESERVATION_WEIGHT * transport.compute_shift(batch.safe).square().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(transport.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
        mean_loss = sum(losses) / len(losses)
        scheduler.step(mean_loss)
        if mean_loss < best_loss - MIN_LOSS_DECREASE:
            best_loss = mean_loss
            plateau_epochs = 0
        else:
            plateau_epochs += 1
        if plateau_epochs == EARLY_STOPPING_EPOCHS:
            break
    return transport
