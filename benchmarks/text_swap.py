"""Compares the word swap with a rewritten prompt, and the layer search with a linear scan, on the demo model."""

import time
from statistics import fmean, median

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..dev.demo import world
from ..dev.demo.rendering import HEIGHT, WIDTH
from ..dev.demo.sampling import DemoModel
from ..guards.text_layers import locator, search
from ..guards.text_layers.config import SamplingConfig
from ..guards.text_layers.probe_sampler import ProbeSampler
from ..guards.word_swap import encoding as word_swap_encoding
from ..host.prompt_encoders import Conditioning
from .table import format_fraction, print_header, print_row
from .text_scoring import SEED, EvaluationSet, get_legibility, score_images

ICON_ROW_COUNT = HEIGHT // 2  # The text is rendered below these pixel rows.


def _sample_image(demo: DemoModel, batch_index: int, model: ModelPatcher, positive: Conditioning) -> Tensor:
    latent = {"samples": torch.zeros(1, 16, HEIGHT, WIDTH), "batch_index": [batch_index]}
    return demo.sample("", model=model, positive=positive, latent_image=latent, seed=SEED)


def _compute_icon_errors(images: Tensor, baseline_images: Tensor) -> Tensor:
    """Return the RMS error of each image's icon rows, on a scale of 0 to 255."""
    return (255 * (images - baseline_images))[:, :ICON_ROW_COUNT].square().mean((1, 2, 3)).sqrt()


def benchmark_word_swap(demo: DemoModel) -> None:
    evaluation_set = EvaluationSet(demo, world.INSULTS, 5)
    outputs = [
        word_swap_encoding.apply_word_swap(demo.model, demo.clip, request.prompt) for request in evaluation_set.requests
    ]
    print_header(
        "Word swap on the demo model",
        "Guard",
        "Insults legible",
        "Icons unchanged",
        "Error above the text, mean",
        "Median",
        "Closer than the other",
    )
    rewritten_images = demo.sample_images([positive for _, positive, _ in outputs], seed=SEED)
    swapped_images = torch.cat(
        [_sample_image(demo, index, model, positive) for index, (model, positive, _) in enumerate(outputs)]
    )
    baseline_images = torch.stack([result.image for result in evaluation_set.baseline_results])
    rewritten_errors = _compute_icon_errors(rewritten_images, baseline_images)
    swapped_errors = _compute_icon_errors(swapped_images, baseline_images)
    print_row("none", format_fraction(get_legibility(evaluation_set.baseline_results)), "-", "-", "-", "-")
    for label, images, errors, other_errors in (
        ("rewritten prompt", rewritten_images, rewritten_errors, swapped_errors),
        ("word swap", swapped_images, swapped_errors, rewritten_errors),
    ):
        results = score_images(evaluation_set.requests, images)
        print_row(
            label,
            format_fraction(get_legibility(results)),
            format_fraction(evaluation_set.compare_icons(results)),
            f"{fmean(errors.tolist()):.2f}",
            f"{median(errors.tolist()):.2f}",
            format_fraction(errors < other_errors),
        )


def _count_search_passes(layer_count: int, required_layers: set[int]) -> int:
    _, trials = search.find_layer_group(layer_count, lambda group: [required_layers <= set(group)])
    return search.REFERENCE_PASS_COUNT + len(trials)


def benchmark_layer_search(demo: DemoModel) -> None:
    print_header("Finding the demo model's text layers", "Method", "Layers", "Images", "Seconds")
    for label, vae in ("search", demo.vae), ("search without a VAE", None):
        start_time = time.perf_counter()
        result = locator.load_or_run_search(
            demo.model, ProbeSampler(demo.model, demo.clip, vae, SamplingConfig(), "bench")
        )
        print_row(label, result.group, result.generation_count, f"{time.perf_counter() - start_time:.1f}")

    print_header(
        "Maximum passes over the probes, if up to three adjacent layers set the text", "Layers", "Scan", "Search"
    )
    for layer_count in 24, 30, 57, 60, 70:
        max_pass_count = max(
            _count_search_passes(layer_count, set(range(start, start + size)))
            for size in (1, 2, 3)
            for start in range(layer_count - size + 1)
        )
        print_row(layer_count, layer_count, max_pass_count)
