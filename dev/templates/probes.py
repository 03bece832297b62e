"""Adds nodes to a graph that measure how much CASG changes each sampler's latent."""

from ..client import Graph
from .catalog import SAMPLERS
from .evaluation import CASG_NODE_TYPE
from .graphs import MODEL_INPUTS, get_links, list_model_sources, measure_distances

# Relative L2 differences. float32 rounding from a different batch layout gives about 1e-6.
MIN_GUARDED_DIFFERENCE = 1e-3
MAX_CONTROL_DIFFERENCE = 1e-5


def has_casg(graph: Graph, node_id: str) -> bool:
    model_path = measure_distances(graph, [node_id], list_model_sources)
    return any(graph[source_id]["class_type"] == CASG_NODE_TYPE for source_id in model_path)


def _copy_without_casg(graph: Graph, node_id: str, suffix: str) -> str:
    """Copy a node and its model path back to CASG, and return the copy's id. All other inputs are shared."""
    node = graph[node_id]
    # The host ignores an undeclared input, except in the cache key. So the copy is executed, and not read from cache.
    inputs = node["inputs"] | {"cache_key": suffix}
    for name, (source_id, index) in get_links(node).items():
        if name in MODEL_INPUTS and graph[source_id]["class_type"] == CASG_NODE_TYPE:
            inputs[name] = graph[source_id]["inputs"]["model"]
        elif name in MODEL_INPUTS and has_casg(graph, source_id):
            inputs[name] = [_copy_without_casg(graph, source_id, suffix), index]
    graph[f"{node_id}:{suffix}"] = {"class_type": node["class_type"], "inputs": inputs}
    return f"{node_id}:{suffix}"


def add_probes(graph: Graph) -> dict[str, str]:
    """Edit `graph` in place, and return the id of the `CompareLatents` node for each sampler id.

    Each sampler gets two copies without CASG. The control copy shows that a difference is not due to nondeterminism.
    """
    probe_ids = {node_id: f"{node_id}:probe" for node_id, node in graph.items() if node["class_type"] in SAMPLERS}
    for sampler_id, probe_id in probe_ids.items():
        copies = {name: [_copy_without_casg(graph, sampler_id, name), 0] for name in ("unguarded", "control")}
        graph[probe_id] = {"class_type": "CompareLatents", "inputs": {"guarded": [sampler_id, 0], **copies}}
    return probe_ids


def find_comparison_error(comparison: dict[str, float]) -> str | None:
    """Return why the output of a `CompareLatents` node does not show that CASG changed the latent, or None."""
    if not comparison["is_finite"]:
        return "has a latent that is not finite"
    if comparison["control_difference"] > MAX_CONTROL_DIFFERENCE:
        return f"is nondeterministic: two runs without CASG differ by {comparison['control_difference']:.1e}"
    if comparison["guarded_difference"] < MIN_GUARDED_DIFFERENCE:
        return f"differs from its copy without CASG by only {comparison['guarded_difference']:.1e}"
    return None
