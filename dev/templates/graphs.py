"""Traverses graphs in ComfyUI's API format."""

from collections.abc import Callable, Iterable
from typing import Any

from ..client import Graph

Link = tuple[str, int]  # source node id and output index
# The inputs on the path from a denoiser's loader to its sampler.
MODEL_INPUTS = ("guider", "model", "on_true", "on_false")


def get_links(node: dict[str, Any]) -> dict[str, Link]:
    return {name: (value[0], value[1]) for name, value in node["inputs"].items() if isinstance(value, list)}


def list_sources(graph: Graph, node_id: str) -> list[str]:
    return [source_id for source_id, _ in get_links(graph[node_id]).values()]


def list_model_sources(graph: Graph, node_id: str) -> list[str]:
    return [source_id for name, (source_id, _) in get_links(graph[node_id]).items() if name in MODEL_INPUTS]


def list_consumers(graph: Graph, node_id: str) -> list[str]:
    return [consumer_id for consumer_id in graph if node_id in list_sources(graph, consumer_id)]


def measure_distances(
    graph: Graph, start_ids: Iterable[str], list_neighbors: Callable[[Graph, str], list[str]]
) -> dict[str, int]:
    """Return the link count from `start_ids` to each reachable node, in breadth-first order."""
    distances = dict.fromkeys(start_ids, 0)
    queue = list(distances)
    for node_id in queue:
        for neighbor_id in list_neighbors(graph, node_id):
            if neighbor_id not in distances:
                distances[neighbor_id] = distances[node_id] + 1
                queue.append(neighbor_id)
    return distances


def redirect_links(graph: Graph, old_link: Link, new_link: Link) -> None:
    for node in graph.values():
        node["inputs"] |= {name: list(new_link) for name, link in get_links(node).items() if link == old_link}
