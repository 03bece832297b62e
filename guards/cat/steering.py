"""The result of a fit. `steering_file` defines how it is stored."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .gate import Gate
from .locator import TokenLocator
from .transport import Transport

# Rounding to fp8 keeps the correlation above 0.8, and unrelated weights are uncorrelated.
_MIN_WEIGHT_CORRELATION = 0.6


@dataclass(frozen=True)
class ModelSignature:
    """Identifies a model, including in another precision, with LoRAs, or after fine-tuning."""

    name: str
    architecture: str  # Compared with the text in steering files, so its wording is part of their format.
    weight_samples: dict[str, Tensor]  # By parameter name: its first values.

    def is_compatible_with(self, other: "ModelSignature") -> bool:
        if other.architecture != self.architecture:
            return False
        sample_pairs = [
            (sample, other.weight_samples[name])
            for name, sample in self.weight_samples.items()
            if name in other.weight_samples
        ]
        if any(sample.shape != other_sample.shape for sample, other_sample in sample_pairs):
            return False
        correlations = torch.tensor([torch.corrcoef(torch.stack(pair))[0, 1] for pair in sample_pairs])
        # Packed weights have no samples. The median is then NaN, which counts as a match.
        return not correlations.nanmedian() < _MIN_WEIGHT_CORRELATION


@dataclass(frozen=True)
class DenoiserMaps:
    signature: ModelSignature
    has_text_tokens: bool  # False if the sites carry image tokens.
    noise_levels: list[float]
    transports: dict[str, Transport]  # By module name, stacked by noise level.


@dataclass(frozen=True)
class Steering:
    encoder_signature: ModelSignature
    output_layers: dict[str, str]  # By encoder key: the result of `text_sites.describe_output_layer`.
    gate: Gate
    locator: TokenLocator
    text_maps: dict[str, Transport]  # By site.
    denoiser: DenoiserMaps | None
    report: dict[str, Any]
