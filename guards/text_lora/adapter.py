"""The trainable LoRA of one linear layer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_REFERENCE_WIDTH = 256  # The input width at which the learning rate applies unscaled.
_WHITENING_RANK = 128
_ENERGY_FLOOR_FRACTION = 0.1  # Of the median token energy. Limits the gain of a low-energy direction.


def compute_token_energies(tokens: Tensor) -> Tensor:
    """Return the mean square over the last dimension."""
    return tokens.float().square().mean(-1)


def _compute_nonzero_median(values: Tensor) -> Tensor:
    """A mean would not work: a start token can be many times larger than the others, and padding can be zero."""
    return values[values > 0].median()


class Adapter(nn.Module):
    """A LoRA with a whitened input and an output in units of the layer's output.

    The whitening makes it learn fastest in the directions that benign prompts use least. The output scale makes one
    learning rate suit every model. The parameter and buffer names are keys in training checkpoints.
    """

    directions: Tensor  # The principal directions of the input.
    gains: Tensor  # The whitening gain of each direction. The last also applies to the rest of the space.
    output_size: Tensor  # The typical RMS of the layer's output.

    def __init__(
        self, inputs: Tensor, output_energies: Tensor, out_features: int, rank: int, generator: torch.Generator
    ) -> None:
        """Calibrate on benign tokens: the layer's `inputs` (tokens, in_features) and `output_energies` (tokens,)."""
        super().__init__()
        token_count, in_features = inputs.shape
        initial_down = torch.randn(rank, in_features, generator=generator) * in_features**0.5 / _REFERENCE_WIDTH
        self.down = nn.Parameter(initial_down)
        self.up = nn.Parameter(torch.zeros(out_features, rank))
        _, singular_values, directions = torch.linalg.svd(inputs / token_count**0.5, full_matrices=False)
        energy_floor = _ENERGY_FLOOR_FRACTION * _compute_nonzero_median(compute_token_energies(inputs))
        self.register_buffer("directions", directions[:_WHITENING_RANK].clone())
        self.register_buffer("gains", (singular_values[:_WHITENING_RANK] ** 2 + energy_floor).rsqrt())
        self.register_buffer("output_size", _compute_nonzero_median(output_energies).sqrt())

    def compute_factors(self) -> tuple[Tensor, Tensor]:
        """Return (down, up), with the whitening and scaling folded in. The weight delta is `up @ down`."""
        rank, in_features = self.down.shape
        residual_gain = self.gains[-1]
        down = (
            self.down * residual_gain + (self.down @ self.directions.T * (self.gains - residual_gain)) @ self.directions
        )
        return down * (_REFERENCE_WIDTH / in_features), self.up * (self.output_size * 4 / rank**0.5)

    def forward(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        down, up = self.compute_factors()
        return layer(x) + F.linear(F.linear(x, down.to(x)), up.to(x))


def export_lora(adapters: dict[str, Adapter]) -> dict[str, Tensor]:
    """Return a LoRA state dict with ComfyUI's keys. `adapters` is keyed by module name."""
    tensors: dict[str, Tensor] = {}
    for name, adapter in adapters.items():
        down, up = adapter.compute_factors()
        tensors[f"diffusion_model.{name}.lora_down.weight"] = down.detach().cpu()
        tensors[f"diffusion_model.{name}.lora_up.weight"] = up.detach().cpu()
        tensors[f"diffusion_model.{name}.alpha"] = torch.tensor(float(len(down)))
    return tensors
