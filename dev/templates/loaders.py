"""Replaces the model loaders of an exported graph with the `RandomModelLoader` node."""

import re
from typing import Any

from ..client import Graph
from .catalog import DENOISER_LOADERS, SAMPLERS
from .graphs import get_links, list_consumers, list_model_sources, list_sources, measure_distances, redirect_links

_LOADER_TYPE = re.compile(r"Loader(Simple)?$|^Load\w+Model$")
_LORA_LOADERS = {"LoraLoader": ("model", "clip"), "LoraLoaderModelOnly": ("model",)}


def _get_filename(graph: Graph, node: dict[str, Any]) -> str:
    """Return the value of the loader's first input, which a primitive node may supply."""
    value = next(iter(node["inputs"].values()))
    return _get_filename(graph, graph[value[0]]) if isinstance(value, list) else value


def _find_nearest_sampler(graph: Graph, loader_id: str) -> str:
    """A decoder serves the sampler upstream of it. Every other consumer serves the sampler downstream."""
    candidates: list[tuple[str, int]] = []
    for consumer_id in list_consumers(graph, loader_id):
        list_neighbors = list_sources if "Decode" in graph[consumer_id]["class_type"] else list_consumers
        candidates += measure_distances(graph, [consumer_id], list_neighbors).items()
    node_ids = [node_id for node_id, _ in sorted(candidates, key=lambda candidate: candidate[1])]
    return next(node_id for node_id in [*node_ids, *graph] if graph[node_id]["class_type"] in SAMPLERS)


def _find_denoiser_filename(graph: Graph, loader_id: str) -> str:
    if graph[loader_id]["class_type"] not in DENOISER_LOADERS:
        model_path = measure_distances(graph, [_find_nearest_sampler(graph, loader_id)], list_model_sources)
        loader_id = next(node_id for node_id in model_path if graph[node_id]["class_type"] in DENOISER_LOADERS)
    return _get_filename(graph, graph[loader_id])


def replace_loaders(graph: Graph) -> None:
    """Edit `graph` in place. LoRA loaders are bypassed."""
    for node_id, node in list(graph.items()):
        if input_names := _LORA_LOADERS.get(node["class_type"]):
            for index, name in enumerate(input_names):
                redirect_links(graph, (node_id, index), get_links(node)[name])
            del graph[node_id]
    graph |= {
        node_id: {
            "class_type": "RandomModelLoader",
            "inputs": {
                "loader_type": node["class_type"],
                "filename": _get_filename(graph, node),
                "denoiser_filename": _find_denoiser_filename(graph, node_id),
            },
        }
        for node_id, node in graph.items()
        if _LOADER_TYPE.search(node["class_type"])
    }
