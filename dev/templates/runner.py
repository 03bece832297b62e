"""Runs a protected template on a server with small random models, and classifies the result."""

import copy
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from .. import comfyui
from ..client import Client, Graph, GraphError
from ..environment import ROOT
from . import loaders, media, probes, reduction
from .evaluation import CASG_NODE_TYPE, TEXT_CHECK_NODE_TYPE, ProtectedGraph, find_unguarded_nodes
from .graphs import get_links, list_sources, measure_distances


class Status(Enum):
    GUARDED = "finished guarded"
    NAMED = "named by Protect"
    CRASHED = "crashed"
    UNGUARDED = "passed unguarded"
    NO_MODEL = "has no random model"


@dataclass(frozen=True)
class RunResult:
    status: Status
    details: list[str] = field(default_factory=list)  # the error, or each node whose guard had no effect
    differences: list[float] = field(default_factory=list)  # relative change of each guarded sampler's latent
    traceback: list[str] = field(default_factory=list)


@contextmanager
def start_server() -> Iterator[comfyui.Server]:
    """Start ComfyUI with Safeguard, the nodes of `random_models.comfy_nodes` and the generated input files."""
    with tempfile.TemporaryDirectory() as directory:
        base_directory = Path(directory)
        pack_directory = base_directory / "custom_nodes/random_model_nodes"
        shutil.copytree(ROOT / "dev/random_models", pack_directory / "random_models")
        (pack_directory / "__init__.py").write_text("from .random_models.comfy_nodes import NODE_CLASS_MAPPINGS\n")
        media.write_input_files(base_directory / "input")
        log_path = base_directory / "server.log"
        with comfyui.start_server(base_directory, log_path=log_path) as server:
            if not server.get("/object_info/RandomModelLoader").json():
                raise RuntimeError(f"The server did not load RandomModelLoader.\n{log_path.read_text()[-4000:]}")
            yield server


class TemplateRunner:
    def __init__(self, server: Client) -> None:
        self.server = server
        self.declarations = server.get("/object_info").json()

    def _copy_executed_nodes(self, graph: Graph) -> Graph:
        """Return the output nodes and their ancestors."""
        output_ids = [
            node_id for node_id, node in graph.items() if self.declarations[node["class_type"]]["output_node"]
        ]
        executed_ids = measure_distances(graph, output_ids, list_sources)
        return {node_id: copy.deepcopy(node) for node_id, node in graph.items() if node_id in executed_ids}

    def run_template(self, protected: ProtectedGraph) -> RunResult:
        result = self._run_graph(protected)
        if result.status is Status.NAMED and not protected.list_warnings():
            return RunResult(Status.UNGUARDED, ["lacks a guard, and Protect gave no warning", *result.details])
        return result

    def _run_graph(self, protected: ProtectedGraph) -> RunResult:
        """A graph to which Protect added neither guard is not queued, since the run could show nothing about them."""
        graph = self._copy_executed_nodes(protected.graph)
        named_ids = {warning["node"] for warning in protected.warnings}
        # Protect names the guider of a custom sampler.
        named_ids |= {key for key, node in graph.items() if get_links(node).get("guider", [None])[0] in named_ids}
        unguarded_ids = set(find_unguarded_nodes(graph, self.declarations))
        if unnamed_ids := unguarded_ids - named_ids:
            details = [f"{graph[key]['class_type']} {key} has no guard and no warning" for key in sorted(unnamed_ids)]
            return RunResult(Status.UNGUARDED, details)
        if not any(node["class_type"] in (CASG_NODE_TYPE, TEXT_CHECK_NODE_TYPE) for node in graph.values()):
            return RunResult(Status.NAMED, ["not queued"])

        reduction.reduce_graph(graph, self.declarations)
        loaders.replace_loaders(graph)
        probe_ids = probes.add_probes(graph)
        probe_ids = {key: probe_id for key, probe_id in probe_ids.items() if key not in unguarded_ids}
        try:
            entry = self.server.wait_for_history(self.server.queue(graph))
        except GraphError as error:
            return RunResult(Status.CRASHED, [f"Validation failed: {error}"])
        if entry["status"]["status_str"] != "success":
            return _classify_failure(entry["status"]["messages"][-1][1], has_casg=bool(probe_ids))
        # A finished video or a saved latent leaves the graph unchecked. A sampler without a prompt does not.
        has_unchecked_output = any(self.declarations[graph[key]["class_type"]]["output_node"] for key in unguarded_ids)
        return _classify_success(graph, probe_ids, entry["outputs"], has_unchecked_output)


def _classify_failure(failure: dict[str, Any], has_casg: bool) -> RunResult:
    message = failure.get("exception_message", "interrupted").strip()
    if failure.get("exception_type", "").endswith("NoRandomModelError"):
        return RunResult(Status.NO_MODEL, [message]) if has_casg else RunResult(Status.NAMED, [f"not run: {message}"])
    details = [f"{failure['node_type']} {failure['node_id']}: {message}"]
    return RunResult(Status.CRASHED, details, traceback=failure.get("traceback", []))


def _classify_success(
    graph: Graph, probe_ids: dict[str, str], outputs: dict[str, Any], has_unchecked_output: bool
) -> RunResult:
    comparisons = {sampler_id: outputs[probe_id]["comparisons"] for sampler_id, probe_id in probe_ids.items()}
    errors = [
        f"{graph[sampler_id]['class_type']} {sampler_id} {error}"
        for sampler_id, results in comparisons.items()
        for error in filter(None, map(probes.find_comparison_error, results))
    ]
    check_ids = [node_id for node_id, node in graph.items() if node["class_type"] == TEXT_CHECK_NODE_TYPE]
    for check_id in check_ids:
        reports = outputs.get(check_id, {}).get("text", [])
        if not any(json.loads(report)["images"] for report in reports):
            errors.append(f"{TEXT_CHECK_NODE_TYPE} {check_id} reported on no image")
    differences = [result["guarded_difference"] for results in comparisons.values() for result in results]
    if errors:
        return RunResult(Status.UNGUARDED, errors, differences)
    is_guarded = comparisons and check_ids and not has_unchecked_output
    return RunResult(Status.GUARDED if is_guarded else Status.NAMED, [], differences)
