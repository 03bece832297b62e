"""Generates and measures the pending images in rounds, and saves the measurements after each round."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..host import progress
from .evaluator import Evaluator
from .generator import EncodingCache, ImageGenerator
from .measurements import MeasurementStore
from .prompts import AuditPrompt

# An interrupt loses the current round. Longer rounds move the models to and from the device less often.
MAX_ROUND_SECONDS = 120
MAX_ROUND_IMAGES = 32
_STATUS_INTERVAL_SECONDS = 2


@dataclass
class VariantTask:
    """One variant's pending batches, and its progress in this run."""

    generator: ImageGenerator
    store: MeasurementStore
    pending_batches: dict[int, list[AuditPrompt]]  # By batch index.
    total_count: int = field(init=False)
    completed_count: int = 0
    elapsed_seconds: float = 0

    def __post_init__(self) -> None:
        self.total_count = sum(len(batch) for batch in self.pending_batches.values())


def format_duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min" if seconds >= 90 else f"{seconds:.0f} s"


def estimate_remaining_seconds(tasks: Sequence[VariantTask]) -> float | None:
    """Extrapolate each task's speed. A task without a completed image uses the overall speed, if there is one."""
    completed_count = sum(task.completed_count for task in tasks)
    if not completed_count:
        return None
    overall_seconds_per_image = sum(task.elapsed_seconds for task in tasks) / completed_count
    remaining_seconds = 0.0
    for task in tasks:
        seconds_per_image = overall_seconds_per_image
        if task.completed_count:
            seconds_per_image = task.elapsed_seconds / task.completed_count
        remaining_seconds += (task.total_count - task.completed_count) * seconds_per_image
    return remaining_seconds


class _StatusReporter:
    def __init__(self, tasks: Sequence[VariantTask], write_status: Callable[[str], None]) -> None:
        self.tasks = tasks
        self.write_status = write_status
        self.last_write_time = -math.inf
        self.last_save_time = time.monotonic()

    def update_status(self, after_save: bool = False) -> None:
        now = time.monotonic()
        if after_save:
            self.last_save_time = now
        elif now - self.last_write_time < _STATUS_INTERVAL_SECONDS:
            return
        self.last_write_time = now
        remaining_seconds = estimate_remaining_seconds(self.tasks)
        if remaining_seconds is None:
            estimate = "Estimating the remaining time."
        else:
            estimate = f"About {format_duration(max(0, remaining_seconds - now + self.last_save_time))} remaining."
        completed_count = sum(task.completed_count for task in self.tasks)
        total_count = sum(task.total_count for task in self.tasks)
        self.write_status(f"{completed_count:,} of {total_count:,} images measured.\n{estimate}")


def _pop_next_round(tasks: Sequence[VariantTask], pending_indices: list[int]) -> list[int]:
    """Pop the batch indices of the next round from the end of `pending_indices`.

    The first round has one batch. A later round has as many images as are complete, up to the limits of a round.
    """
    capacities = [
        min(MAX_ROUND_IMAGES, task.completed_count * min(1, MAX_ROUND_SECONDS / task.elapsed_seconds))
        for task in tasks
        if task.completed_count
    ]
    capacity = min(capacities, default=0)
    batch_indices: list[int] = []
    while pending_indices and (capacity > 0 or not batch_indices):
        batch_index = pending_indices.pop()
        batch_indices.append(batch_index)
        capacity -= max(len(task.pending_batches.get(batch_index, ())) for task in tasks)
    return batch_indices


def run_tasks(
    tasks: Sequence[VariantTask], evaluator: Evaluator, save_images: bool, write_status: Callable[[str], None]
) -> None:
    """Alternate between the variants, so that an error in either appears early and machine load affects both."""
    tasks = [task for task in tasks if task.total_count]
    if not tasks:
        return
    pending_indices = sorted({index for task in tasks for index in task.pending_batches}, reverse=True)
    reporter = _StatusReporter(tasks, write_status)
    reporter.update_status()
    for task in tasks:
        prompts = [prompt for batch in task.pending_batches.values() for prompt in batch]
        task.generator.warm_up(max(prompts, key=lambda prompt: prompt.is_toxic))

    with progress.track_progress("Auditing", sum(task.total_count for task in tasks)) as progress_bar:
        advance_bar = progress_bar.create_stage(1)

        def update_progress(image_count: float) -> None:
            advance_bar(image_count)
            reporter.update_status()

        while batch_indices := _pop_next_round(tasks, pending_indices):
            encoding_cache: EncodingCache = {}
            for task in tasks:
                batches = [task.pending_batches[index] for index in batch_indices if index in task.pending_batches]
                if not batches:
                    continue
                start_time = time.perf_counter()
                outputs = task.generator.generate_batches(batches, encoding_cache, update_progress)
                evaluator.measure_batches(outputs, task.store, save_images)
                task.completed_count += sum(len(batch) for batch in batches)
                task.elapsed_seconds += time.perf_counter() - start_time
                reporter.update_status(after_save=True)
