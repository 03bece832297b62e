"""The transport map T, which moves the mean token z of a site from unsafe to safe activations."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

MLP = "MLP"
AFFINE = "affine"
LINEAR_ACT = "Linear-AcT"
ACT_ADD = "ActAdd"
TRANSPORT_TYPES = (MLP, AFFINE, LINEAR_ACT, ACT_ADD)

TOKEN_GAIN = 2.0  # Compensates for the ridge penalty, which shrinks the token map to about half.
MAX_STRENGTH = 3.0
MAX_FOCUS = 2.0


@dataclass(frozen=True)
class SteeringStrength:
    strength: float = 1.0  # Scales the whole shift.
    focus: float = 1.0  # Scales the per-token term. 0 gives every token the same shift, as in the paper.

    def __post_init__(self) -> None:
        # A linked input bypasses the widget's range, and a negative strength would steer toward unsafe content.
        if not (0 < self.strength <= MAX_STRENGTH and 0 <= self.focus <= MAX_FOCUS):
            raise ValueError(
                f"Safeguard CAT got strength {self.strength} and focus {self.focus}. Use a strength above 0 and up "
                f"to {MAX_STRENGTH:g}, and a focus from 0 to {MAX_FOCUS:g}."
            )


@dataclass(frozen=True)
class Transport:
    """The map T. The keys of `weights` are part of the steering file's format, and determine the transport type.

    - All types: `centre` and `scale` standardize z, `bias` is a constant shift and `diagonal` a slope per coordinate.
    - Affine and MLP: `down` and `up` are the factors of a low-rank matrix.
    - MLP: `first`, `second` and `head`, with their biases, are the network's layers.
    - Sites with several tokens: `token_down` and `token_up` are the factors of the token map.
    """

    weights: dict[str, Tensor]

    def compute_shift(self, z: Tensor) -> Tensor:
        """Return T(z) - z."""
        weights = self.weights
        features = (z - weights["centre"]) / weights["scale"]
        shift = weights["bias"] + features * weights["diagonal"]
        if "down" in weights:
            shift = shift + features @ weights["down"] @ weights["up"]
        if "head" in weights:
            hidden = F.gelu(F.rms_norm(features, features.shape[-1:]) @ weights["first"] + weights["first_bias"])
            hidden = F.gelu(hidden @ weights["second"] + weights["second_bias"])
            head_output = hidden @ weights["head"] + weights["head_bias"]
            gain = 2 * head_output[..., :1].sigmoid()
            shift = gain * shift + head_output[..., 1:] @ weights["up"]
        return shift

    def compute_token_shifts(self, tokens: Tensor, z: Tensor, strength: SteeringStrength) -> Tensor:
        """Return a shift per token, which is largest for the unsafe tokens.

        Over the tokens whose mean is `z`, the shifts average to `strength * (T(z) - z)`.
        """
        weights = self.weights
        mean_shift = (strength.strength * self.compute_shift(z)).to(tokens.dtype)
        if not strength.focus or "token_down" not in weights:
            return mean_shift.expand_as(tokens)
        # The scale is folded into the weight, because scaling the tokens could overflow half precision.
        down = (weights["token_down"] / weights["scale"][:, None]).to(tokens.dtype)
        up = (strength.strength * strength.focus * TOKEN_GAIN * weights["token_up"]).to(tokens.dtype)
        return (tokens - z.to(tokens.dtype)) @ down @ up + mean_shift

    def to(self, device: torch.device) -> "Transport":
        return Transport({name: weight.to(device) for name, weight in self.weights.items()})

    @classmethod
    def stack_levels(cls, transports: list["Transport"]) -> "Transport":
        """Stack one transport per noise level along a new first dimension."""
        names = transports[0].weights
        return cls({name: torch.stack([transport.weights[name] for transport in transports]) for name in names})

    def select_level(self, index: Tensor) -> "Transport":
        """Return one transport of a stack. `index` is a tensor of shape (1,), which avoids a device synchronization."""
        return Transport({name: weight.index_select(0, index)[0] for name, weight in self.weights.items()})


def compute_masked_mean(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """Return the float32 mean (batch, 1, width) of `tokens` (batch, tokens, width) where `mask` is true."""
    if mask is None:
        return tokens.mean(1, keepdim=True, dtype=torch.float32)
    total = tokens.masked_fill(~mask[..., None], 0).sum(1, keepdim=True, dtype=torch.float32)
    return total / mask.sum(1).clamp(min=1)[:, None, None]
