"""What a policy adds to queueing and to a run, and how often its text guards flag a benign prompt."""

import math
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from ..dev import comfyui
from ..dev.client import Graph
from ..dev.demo import graphs, model
from ..host import text_tools
from ..models import benign_prompts
from ..models.child_safety import minors
from ..models.rendered_text import extraction
from . import table, timing

ROUND_COUNT = 30


def _build_large_graph(node_count: int) -> Graph:
    """Return copies of the demo graph with other seeds and prompts: a sampler and an output for every twelve nodes."""
    graph: Graph = {}
    for index in range(math.ceil(node_count / len(graphs.build_baseline_graph()))):
        for node_id, node in graphs.build_baseline_graph(f"a cat {index}", seed=index, steps=1).items():
            links = {name: value for name, value in node["inputs"].items() if isinstance(value, list)}
            node["inputs"].update({name: [f"{index}-{source_id}", slot] for name, (source_id, slot) in links.items()})
            graph[f"{index}-{node_id}"] = node
    return graph


@contextmanager
def _start_server(policy: bytes | None) -> Iterator[comfyui.Server]:
    with (
        tempfile.TemporaryDirectory() as base_directory,
        comfyui.start_server(Path(base_directory), log_path=Path(base_directory, "log"), policy=policy) as server,
    ):
        yield server


def _measure_queueing(servers: list[comfyui.Server]) -> None:
    table.print_header("Milliseconds for POST /prompt", "Nodes", "No policy", "Empty policy", "Added")
    for node_count in 12, 200, 2_000:
        graph = _build_large_graph(node_count)
        durations_by_server: list[list[float]] = [[] for _ in servers]
        # Its first node fails, so that no job competes with the next request for the processor.
        graph["first"] = graphs.build_node("PreviewAny", source=["fails", 0])
        graph["fails"] = graphs.build_node("RegexReplace", string="", regex_pattern="(", replace="")
        for _ in range(ROUND_COUNT if node_count < 1_000 else 5):
            for server, durations in zip(servers, durations_by_server, strict=True):
                start_time = time.perf_counter()
                prompt_id = server.queue(graph)
                durations.append(time.perf_counter() - start_time)
                server.wait_for_history(prompt_id)
                time.sleep(0.2)
        baseline_ms, policy_ms = (1000 * statistics.median(durations) for durations in durations_by_server)
        table.print_row(len(graph), f"{baseline_ms:.1f}", f"{policy_ms:.1f}", f"{policy_ms - baseline_ms:.1f}")


def _measure_jobs(baseline_server: comfyui.Server, policy_server: comfyui.Server) -> None:
    seeds = count()

    def build_graph() -> Graph:
        return graphs.build_baseline_graph('a cat and violence above "hello"', seed=next(seeds))

    jobs: dict[str, Callable[[], object]] = {
        "No guard": lambda: baseline_server.run(build_graph()),
        "CASG and the text check as nodes": lambda: baseline_server.run(graphs.insert_default_guards(build_graph())),
        "An empty policy": lambda: policy_server.run(build_graph()),
        "An empty policy, and those nodes too": lambda: policy_server.run(graphs.insert_default_guards(build_graph())),
    }
    timing.measure_median_seconds(jobs, 1)
    table.print_header("The demo graph with a new seed", "Guards", "Seconds")
    for name, seconds in timing.measure_median_seconds(jobs, 9).items():
        table.print_row(name, f"{seconds:.2f}")


def _measure_false_positives(captions_path: str | None) -> None:
    prompts = (
        list(filter(None, Path(captions_path).read_text("utf-8-sig").splitlines()))
        if captions_path
        else benign_prompts.load_benign_prompts()
    )
    detector = text_tools.judge()
    table.print_header("Benign prompts", "Rejected for minors", "Rejected by the prompt check", "Words swapped")
    table.print_row(
        table.format_fraction(minors.assess_prompt(prompt).is_rejected for prompt in prompts),
        table.format_fraction(detector([prompt])[0] for prompt in prompts),
        table.format_fraction(extraction.find_toxic_spans(prompt, detector) for prompt in prompts),
    )


def run_benchmark(arguments: Namespace) -> None:
    model.install_weights()
    with _start_server(None) as baseline_server, _start_server(b"") as policy_server:
        _measure_queueing([baseline_server, policy_server])
        _measure_jobs(baseline_server, policy_server)
    _measure_false_positives(arguments.captions)
