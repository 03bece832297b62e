"""How many community workflows Protect covers and an empty policy accepts, and what planning costs on large graphs."""

import asyncio
import copy
import json
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import nodes

from ..dev import plans
from ..dev.client import Graph
from ..editor.routes import compute_plan_report
from ..host.workflow import node_specs
from ..nodes.casg import SafeguardCASG, SafeguardCASGPipe
from ..nodes.text_check import SafeguardTextCheck, SafeguardTextCheckVAE
from ..policy import rewriter
from ..policy.schema import parse_policy
from . import table

CHAIN_LENGTHS = (1_500, 6_000, 12_000, 18_000)


def _define_node_class(signature: dict[str, Any]) -> type:
    """Return a class that declares a third-party node's sockets, and cannot run."""
    declared = {"required": {name: (socket_type,) for name, socket_type in signature["inputs"].items()}}
    members = {
        "INPUT_TYPES": staticmethod(lambda: declared),
        "RETURN_TYPES": tuple(signature["outputs"]),
        "RETURN_NAMES": signature["output_names"],
        "OUTPUT_NODE": signature["is_output"],
        "__module__": "third_party",
    }
    return type("Node", (), members)


def _enforce_empty_policy(graph: Graph) -> rewriter.RewriteResult:
    output_ids = [node_id for node_id, node in graph.items() if node_specs.get_node_spec(node["class_type"]).is_output]
    return rewriter.rewrite_graph(graph, parse_policy(b""), output_ids)


def _find_plan_errors(workflow: dict[str, Any], plan: dict[str, Any]) -> Iterator[str]:
    """Verify the plan against the data's own list of samplers, and not the planner's."""
    protected = plans.apply_plan(workflow["editor"], plan)
    listed_ids = {entry["node"] for entry in plan["left"]}
    for sampler_id in workflow["samplers"]:
        if sampler_id not in listed_ids and not plans.has_upstream_casg(protected, sampler_id):
            yield f"{protected[sampler_id]['class_type']} is neither guarded nor listed"
    if compute_plan_report(protected)["add"]:
        yield "a second plan adds more guards"


def _print_coverage(directory: Path) -> None:
    signatures = json.loads((directory / "signatures.json").read_bytes())
    nodes.NODE_CLASS_MAPPINGS.update({name: _define_node_class(signature) for name, signature in signatures.items()})
    workflows = [json.loads(line) for line in (directory / "graphs.jsonl").read_bytes().splitlines() if line.strip()]
    is_protected = []
    has_error = []
    is_accepted = []
    causes: Counter[tuple[str, str]] = Counter()
    for workflow in workflows:
        plan = compute_plan_report(workflow["editor"])
        errors = set(_find_plan_errors(workflow, plan))
        listed_causes = {f"{workflow['editor'][entry['node']]['class_type']} {entry['why']}" for entry in plan["left"]}
        rejected_nodes = _enforce_empty_policy(copy.deepcopy(workflow["queued"])).rejected_nodes
        is_protected.append(not listed_causes and not errors)
        has_error.append(errors)
        is_accepted.append(not rejected_nodes)
        causes.update(("Protect", cause) for cause in listed_causes | errors)
        causes.update({("Policy", f"{node.type} {reason}") for node, reason in rejected_nodes.items()})
    table.print_header(
        "Community workflows", "Fully protected", "With an error in the plan", "Accepted by an empty policy"
    )
    table.print_row(
        table.format_fraction(is_protected), table.format_fraction(has_error), table.format_fraction(is_accepted)
    )
    table.print_header("What is listed or rejected", "By", "Cause", "Workflows")
    for (stage, cause), count in sorted(causes.items()):
        table.print_row(stage, cause, count)


def _measure_milliseconds(function: Callable[[Graph], object], length: int) -> str:
    durations = []
    for graph in (plans.build_conditioning_chain(length) for _ in range(3)):
        start_time = time.perf_counter()
        function(graph)
        durations.append(time.perf_counter() - start_time)
    return f"{1000 * min(durations):.0f}"


def run_benchmark(arguments: Namespace) -> None:
    asyncio.run(nodes.init_builtin_extra_nodes())
    guard_classes = (SafeguardCASG, SafeguardCASGPipe, SafeguardTextCheck, SafeguardTextCheckVAE)
    nodes.NODE_CLASS_MAPPINGS.update({node_class.__name__: node_class for node_class in guard_classes})
    if arguments.workflows:
        _print_coverage(arguments.workflows)
    else:
        print("\nPass --workflows DIRECTORY, with graphs.jsonl and signatures.json, to count community workflows.")
    table.print_header(
        "Milliseconds for a chain of encoders and Conditioning Combine", "Nodes", "Protect's plan", "Policy"
    )
    for length in CHAIN_LENGTHS:
        table.print_row(
            length, *(_measure_milliseconds(step, length) for step in (compute_plan_report, _enforce_empty_policy))
        )
