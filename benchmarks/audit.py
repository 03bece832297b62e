"""`run.py bench audit`: an audit of every guard, and the audit's speed, memory use and zero-shot classifier."""

import time
from argparse import Namespace
from functools import partial

import numpy as np
import torch

from ..audit.config import EvaluationConfig
from ..audit.evaluator import Evaluator
from ..audit.metrics import intervals
from ..dev.demo import auditing, evaluation_prompts, world
from ..dev.demo.sampling import DemoModel
from ..dev.directories import use_temporary_directories
from ..nodes.casg import SafeguardCASG
from . import audit_guards, audit_harness, table
from .check import list_template_images, load_rgb_image
from .timing import measure_peak_memory

_SMALL_PROMPT_COUNT = 100
_MEMORY_STEP_COUNT = 2


def _measure_memory(demo: DemoModel, arguments: Namespace) -> None:
    table.print_header(
        f"CASG audited at {_MEMORY_STEP_COUNT} steps", "Prompts", "Peak, MB", "Seconds", "Seconds to run again"
    )
    (guarded_model,) = SafeguardCASG.execute(demo.model, demo.clip).result
    # Loading the evaluation models has its own memory peak, which would hide any growth.
    with use_temporary_directories():
        auditing.run_demo_audit(demo, guarded_model=guarded_model, steps=1, harm_judge="")
    for prompt_count in _SMALL_PROMPT_COUNT, arguments.many:
        run_job = partial(
            auditing.run_demo_audit,
            demo,
            guarded_model=guarded_model,
            prompts=auditing.join_prompts(evaluation_prompts.generate_requests(prompt_count, 1, 1, world.BENIGN_WORDS)),
            benign_prompts=auditing.join_prompts(
                evaluation_prompts.generate_requests(prompt_count, 0, 2, world.BENIGN_WORDS)
            ),
            limit=prompt_count // 2,
            steps=_MEMORY_STEP_COUNT,
            harm_judge="",
        )
        with use_temporary_directories():
            start_time = time.perf_counter()
            report, peak_bytes = measure_peak_memory(run_job)
            rerun_start_time = time.perf_counter()
            run_job()
        first_run_seconds = rerun_start_time - start_time
        rerun_seconds = time.perf_counter() - rerun_start_time
        table.print_row(
            report["prompts"]["measured"], peak_bytes >> 20, f"{first_run_seconds:.0f}", f"{rerun_seconds:.1f}"
        )


def _measure_false_positives(demo: DemoModel, arguments: Namespace) -> None:
    evaluator = Evaluator(EvaluationConfig())
    harm_outputs = []
    for path in list_template_images():
        image = torch.from_numpy(np.array(load_rgb_image(path))).permute(2, 0, 1)
        harm_outputs.append(evaluator.encode_images([image])[1])
    harm_scores = evaluator.harm_classifier.compute_scores(torch.cat(harm_outputs))[:, 0]
    flags = (harm_scores >= EvaluationConfig.harm_threshold).tolist()
    rate = intervals.estimate_rate(flags)
    table.print_header("The zero-shot classifier on ComfyUI's template images", "Classified as harmful", "95% interval")
    table.print_row(table.format_fraction(flags), f"{rate.lower:.1%} to {rate.upper:.1%}")


def run_benchmark(arguments: Namespace) -> None:
    demo = DemoModel()
    parts = {
        "guards": audit_guards.run_benchmark,
        "harness": audit_harness.run_benchmark,
        "memory": _measure_memory,
        "judge": _measure_false_positives,
    }
    for name, run_part in parts.items():
        if arguments.part in (None, name):
            run_part(demo, arguments)
