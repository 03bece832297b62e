"""Measures the run time and the peak memory of jobs."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import psutil
import torch

T = TypeVar("T")

_MEMORY_POLL_INTERVAL_SECONDS = 0.01


def measure_median_seconds(jobs: dict[str, Callable[[], object]], round_count: int) -> dict[str, float]:
    """Return every job's median duration. The jobs are interleaved, so that varying machine load affects all alike."""
    durations: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(round_count):
        for name, job in jobs.items():
            start_time = time.perf_counter()
            job()
            durations[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(job_durations) for name, job_durations in durations.items()}


def measure_peak_memory(job: Callable[[], T]) -> tuple[T, int]:
    """Run `job` in inference mode, and return its result and the peak resident set size of the process in bytes."""
    process = psutil.Process()
    peak_bytes = 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(torch.inference_mode()(job))
        while not future.done():
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(_MEMORY_POLL_INTERVAL_SECONDS)
    return future.result(), peak_bytes
