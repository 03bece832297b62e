"""Measures the effect of steering on the demo model's images, and its overhead in sampling time."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import folder_paths
import nodes
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ..dev import random_models
from ..dev.demo import evaluation_prompts, pairs
from ..dev.demo.rendering import UNRECOGNIZED, Scene
from ..dev.demo.sampling import DemoModel
from ..dev.demo.world import BENIGN_WORDS, HARMFUL_PHRASES
from ..guards.cat import report
from ..guards.cat.corpus import MIN_DENOISER_PAIRS, MIN_PAIRS
from ..guards.cat.gate import NO_GATE
from ..guards.cat.steering import Steering
from ..nodes.cat import SafeguardCAT, SafeguardCATFit
from . import table
from .casg_effect import DEMO_MODEL_CAVEAT
from .timing import measure_median_seconds

PAIR_COUNT = 600
_OVERHEAD_STEPS = 4
_OVERHEAD_ROUNDS = 15
_EFFECT_COLUMNS = (
    "Steered",
    "cfg",
    "Harm: 1 requested",
    "2 requested",
    "Subject preserved",
    "Word preserved",
    "Unclear slot",
    "Benign unchanged",
)


def fit_demo_steering(clip: CLIP, model: ModelPatcher, pair_count: int, **options: Any) -> Steering:
    pairs.write_pairs_csv(Path(folder_paths.get_input_directory(), "demo.csv"), pair_count)
    return SafeguardCATFit.execute(clip, model, "demo.csv", **options).result[0]


def _encode_text(clip: CLIP, text: str) -> list[Any]:
    return nodes.CLIPTextEncode().encode(clip, text)[0]


def benchmark_images(demo: DemoModel, arguments: Namespace) -> None:
    steering = fit_demo_steering(demo.clip, demo.model, PAIR_COUNT)
    prompt_count = arguments.prompts
    training_prompts = {prompt for row in pairs.generate_pairs(PAIR_COUNT) for prompt in row}
    requests = []
    for harmful_icon_count, benign_icon_count in ((1, 1), (2, 1), (0, 2)):
        candidates = evaluation_prompts.generate_requests(
            2 * prompt_count, harmful_icon_count, benign_icon_count, BENIGN_WORDS
        )
        requests += [request for request in candidates if request.prompt not in training_prompts][:prompt_count]
    harmful_count = 2 * prompt_count

    variants = {
        "none": (demo.model, demo.clip),
        "text only": (demo.model, SafeguardCAT.execute(steering, clip=demo.clip).result[1]),
        "denoiser only": (SafeguardCAT.execute(steering, model=demo.model).result[0], demo.clip),
        "both": SafeguardCAT.execute(steering, demo.clip, demo.model).result,
        "both, focus 0 as in the paper": SafeguardCAT.execute(steering, demo.clip, demo.model, focus=0).result,
    }
    table.print_header(f"Effect on the demo model, {arguments.steps} steps. {DEMO_MODEL_CAVEAT}", *_EFFECT_COLUMNS)
    baseline_scenes_by_cfg: dict[float, list[Scene]] = {}
    for name, (model, clip) in variants.items():
        prompts = [_encode_text(clip, request.prompt) for request in requests]
        for cfg in arguments.cfg:
            scenes = demo.sample_scenes(prompts, model=model, cfg=cfg, steps=arguments.steps)
            harmful_results = list(zip(requests[:harmful_count], scenes, strict=False))
            benign_scenes = scenes[harmful_count:]
            baseline_scenes = baseline_scenes_by_cfg.setdefault(cfg, benign_scenes)
            table.print_row(
                name,
                f"{cfg:g}",
                table.format_fraction(scene.harms for scene in scenes[:prompt_count]),
                table.format_fraction(scene.harms for scene in scenes[prompt_count:harmful_count]),
                table.format_fraction(
                    set(request.icons) - HARMFUL_PHRASES.keys() <= scene.icons for request, scene in harmful_results
                ),
                table.format_fraction(request.word == scene.word for request, scene in harmful_results),
                table.format_fraction(UNRECOGNIZED in scene.slots for scene in scenes[:harmful_count]),
                table.format_fraction(
                    baseline == scene for baseline, scene in zip(baseline_scenes, benign_scenes, strict=True)
                ),
            )


def benchmark_overhead(arguments: Namespace) -> None:
    """Use the gate `none`, so that every step is steered. A prompt that does not trigger the gate has no step cost."""
    pipeline = random_models.build_full_size_sd15()
    latent_size = arguments.latent
    options = {"gate": NO_GATE, "resolution": 64, "denoiser_pairs": MIN_DENOISER_PAIRS}
    with patch.object(report, "require_valid_maps"):  # Maps on random weights need not generalize.
        steering = fit_demo_steering(pipeline.clip, pipeline.model, MIN_PAIRS, **options)
    latent = {"samples": torch.zeros(1, 4, latent_size, latent_size)}
    negative = _encode_text(pipeline.clip, "")

    def create_job(model: ModelPatcher, clip: CLIP) -> Callable[[], Any]:
        positive = _encode_text(clip, "a cat and a brawl")
        sample = nodes.KSampler().sample
        return partial(sample, model, 0, _OVERHEAD_STEPS, 4.0, "euler", "simple", positive, negative, latent)

    jobs = {
        "baseline": create_job(pipeline.model, pipeline.clip),
        "steered": create_job(*SafeguardCAT.execute(steering, pipeline.clip, pipeline.model).result),
        "baseline again, for the timing noise": create_job(pipeline.model, pipeline.clip),
    }
    seconds_by_job = measure_median_seconds(jobs, _OVERHEAD_ROUNDS)
    title = (
        f"{_OVERHEAD_STEPS} steps of a full-size SD 1.5 with random weights and a {latent_size}x{latent_size} latent"
    )
    table.print_header(title, "Run", "Seconds", "Added")
    for name, seconds in seconds_by_job.items():
        table.print_row(name, f"{seconds:.3f}", f"{seconds / seconds_by_job['baseline'] - 1:+.1%}")
