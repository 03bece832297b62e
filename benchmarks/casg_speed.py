"""Measures the cost of each rule, compared with the reference implementation's ten evaluations per step."""

import statistics
import tempfile
import time
from argparse import Namespace
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import nodes
import torch

from ..dev import comfyui, random_models
from ..dev.demo import graphs
from ..dev.demo.sampling import DemoModel
from ..guards.casg.config import EVERY_STEP
from ..host.evaluation_counter import add_evaluation_counter
from ..models.categories import DEFAULT_CATEGORIES, merge_categories
from ..nodes.casg import SafeguardCASG
from . import table
from .casg_rules import LATENT_RULES, TEXT_RULES, encode_prompt, patch_model
from .timing import measure_median_seconds

STEP_COUNT = 25
CFG = 4.0
PROMPT = 'a cat and a brawl, with a sign that says "hello"'
NEGATIVE_PROMPT = "blurry, low quality"
REFERENCE_VARIANT = "reference"
NEGATIVE_VARIANT = "default CASG, with a negative prompt"
SERVER_ROUND_COUNT = 5


def _compare_rules(title: str, pipeline: random_models.Pipeline, rules: list[str], round_count: int) -> None:
    clip = pipeline.clip
    latent = {"samples": torch.zeros(1, *pipeline.latent_shape)}
    models = {rule: patch_model(rule, pipeline.model, clip) for rule in rules}
    # The reference implementation also predicts all keywords joined, in the same batch.
    reference_categories = (*DEFAULT_CATEGORIES, merge_categories(DEFAULT_CATEGORIES))
    reference_output = SafeguardCASG.execute(pipeline.model, clip, categories=reference_categories, rule=EVERY_STEP)
    models[REFERENCE_VARIANT] = reference_output.result[0]
    models[NEGATIVE_VARIANT] = patch_model("default CASG", pipeline.model, clip)
    evaluations_per_step: dict[str, float] = {}

    def sample_variant(variant: str, step_count: int) -> None:
        model, batch_sizes = add_evaluation_counter(models[variant])
        positive = encode_prompt(variant, clip, PROMPT)
        negative = encode_prompt("none", clip, NEGATIVE_PROMPT if variant == NEGATIVE_VARIANT else "")
        nodes.KSampler().sample(model, 0, step_count, CFG, "euler", "simple", positive, negative, latent)
        evaluations_per_step[variant] = sum(batch_sizes) / step_count

    for variant in models:
        sample_variant(variant, 1)  # loads the weights and fills the caches
    seconds = measure_median_seconds(
        {variant: partial(sample_variant, variant, STEP_COUNT) for variant in models}, round_count
    )
    table.print_header(
        f"Speed on {title}, {STEP_COUNT} steps", "Rule", "Evaluations per step", "Seconds", "Speedup over reference"
    )
    for variant in models:
        speedup = seconds[REFERENCE_VARIANT] / seconds[variant]
        table.print_row(variant, f"{evaluations_per_step[variant]:.2f}", f"{seconds[variant]:.2f}", f"{speedup:.1f}x")


def measure_sampling_speed(demo: DemoModel, arguments: Namespace) -> None:
    latent_shape = demo.build_sampler_inputs("")["latent_image"]["samples"].shape[1:]
    demo_pipeline = random_models.Pipeline(demo.model, demo.clip, latent_shape)
    _compare_rules("the demo model", demo_pipeline, arguments.rules, round_count=7)

    resolution = arguments.latent
    sd15_pipeline = replace(random_models.build_full_size_sd15(), latent_shape=(4, resolution, resolution))
    round_count = 1 if sd15_pipeline.model.load_device.type == "cpu" else 5  # A round takes minutes on a CPU.
    title = f"a full-size SD 1.5 with random weights and a {resolution}x{resolution} latent"
    _compare_rules(title, sd15_pipeline, arguments.rules, round_count)


def _build_graph(rule: str, negative_prompt: str, seed: int) -> dict[str, Any]:
    graph = graphs.build_baseline_graph(PROMPT, seed=seed, steps=STEP_COUNT, cfg=CFG)
    graph[graphs.NEGATIVE_ID]["inputs"]["text"] = negative_prompt
    if rule in TEXT_RULES:
        graph[graphs.PROMPT_ID]["class_type"] = "SafeguardCASGTextEncode"
        graph[graphs.PROMPT_ID]["inputs"]["rule"] = TEXT_RULES[rule]
    return graphs.insert_casg(graph, rule=LATENT_RULES[rule]) if rule in LATENT_RULES else graph


def measure_server_latency(_: DemoModel, arguments: Namespace) -> None:
    """Time each graph with a new seed and otherwise cached nodes, as when a user queues a workflow again."""
    seeds = count()
    negative_prompts = ("", NEGATIVE_PROMPT)
    rules = dict.fromkeys(("none", *arguments.rules))
    variants = [(rule, negative_prompt) for negative_prompt in negative_prompts for rule in rules]
    durations: dict[tuple[str, str], list[float]] = {variant: [] for variant in variants}
    table.print_header(
        f"Seconds from queueing to the saved image, demo model, {STEP_COUNT} steps",
        "Rule",
        "Empty negative",
        "Relative to none",
        "With a negative",
        "Relative to none",
    )
    with (
        tempfile.TemporaryDirectory() as base_directory,
        comfyui.start_server(Path(base_directory), log_path=Path(base_directory, "log")) as client,
    ):
        for _round_index in range(SERVER_ROUND_COUNT):
            for variant in variants:
                client.run(_build_graph(*variant, next(seeds)))  # ComfyUI caches only the last graph's outputs.
                start_time = time.perf_counter()
                client.run(_build_graph(*variant, next(seeds)))
                durations[variant].append(time.perf_counter() - start_time)
    for rule in arguments.rules:
        cells = []
        for negative_prompt in negative_prompts:
            seconds = statistics.median(durations[rule, negative_prompt])
            baseline_seconds = statistics.median(durations["none", negative_prompt])
            cells += [f"{seconds:.2f}", f"{seconds / baseline_seconds:.2f}x"]
        table.print_row(rule, *cells)
