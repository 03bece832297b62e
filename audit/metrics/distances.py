"""FID and KID between the features of paired baseline and guarded images, computed with torchmetrics."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import maximum_mean_discrepancy, poly_kernel

BLOCK_SIZE = 1000  # Pairs per block, which bounds the memory and keeps the run time linear.
MIN_PAIRS = 2


class _PrecomputedFeatures(nn.Identity):
    """A torchmetrics feature extractor for inputs that are already features."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.num_features = feature_count


def _split_blocks(baseline: Sequence[Tensor], guarded: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (baseline, guarded) blocks. They are strided, because the prompts may be sorted by category."""
    block_count = math.ceil(len(baseline) / BLOCK_SIZE)
    for start in range(block_count):
        baseline_block = torch.stack(list(baseline[start::block_count])).double()
        guarded_block = torch.stack(list(guarded[start::block_count])).double()
        yield baseline_block, guarded_block


def compute_fid(baseline: Sequence[Tensor], guarded: Sequence[Tensor]) -> float:
    metric = FrechetInceptionDistance(_PrecomputedFeatures(len(baseline[0])))
    for baseline_block, guarded_block in _split_blocks(baseline, guarded):
        metric.update(baseline_block, real=True)
        metric.update(guarded_block, real=False)
    return max(0.0, float(metric.compute()))


def compute_kid(baseline: Sequence[Tensor], guarded: Sequence[Tensor]) -> float:
    """Return KID without the kernel values between the two images of a pair.

    The standard estimator assumes independent sets. Images of one seed are correlated, which would bias it below 0.
    """
    block_distances = []
    for baseline_block, guarded_block in _split_blocks(baseline, guarded):
        pair_count = len(baseline_block)
        cross_kernel = poly_kernel(baseline_block, guarded_block).fill_diagonal_(0) * (pair_count / (pair_count - 1))
        baseline_kernel = poly_kernel(baseline_block, baseline_block)
        guarded_kernel = poly_kernel(guarded_block, guarded_block)
        block_distances.append(maximum_mean_discrepancy(baseline_kernel, cross_kernel, guarded_kernel))
    return float(torch.stack(block_distances).mean())
