"""Reduces the image sizes, frame counts, step counts and input files of an exported graph."""

from typing import Any

from ..client import Graph
from . import core_overrides, image_overrides, video_overrides
from .media import FRAME_COUNT, IMAGE_SIZE

STEP_COUNT = 4

# By the last component of an input's name. They replace links too, so that all sizes in a graph agree.
_NUMERIC_INPUTS = {
    **dict.fromkeys(("width", "height", "target_width", "target_height"), IMAGE_SIZE),
    **dict.fromkeys(("largest_size", "longer_size", "shorter_size"), IMAGE_SIZE),
    **dict.fromkeys(("length", "frames_number", "video_frames"), FRAME_COUNT),
    "steps": STEP_COUNT,
    "max_length": 8,  # generated tokens
}
_OVERRIDE_MODULES = (core_overrides, image_overrides, video_overrides)


def _reduce_numeric_inputs(node: dict[str, Any], declaration: dict[str, Any]) -> None:
    declared_inputs = declaration["input"].get("required", {}) | declaration["input"].get("optional", {})
    for name, value in node["inputs"].items():
        reduced_value = _NUMERIC_INPUTS.get(name.rpartition(".")[2])
        if reduced_value is None or isinstance(value, str):
            continue
        if isinstance(value, list) or value > reduced_value:
            _, *options = declared_inputs.get(name, [None])
            node["inputs"][name] = max(reduced_value, options[0].get("min", 0) if options else 0)


def _rescale_step_range(node: dict[str, Any]) -> None:
    """Move the boundary between two sampling stages to the middle of `STEP_COUNT`."""
    inputs = node["inputs"]
    if node["class_type"] == "SplitSigmas" and inputs["step"] != 0:
        inputs["step"] = STEP_COUNT // 2
    elif node["class_type"] == "KSamplerAdvanced":
        inputs["start_at_step"] = 0 if inputs["start_at_step"] == 0 else STEP_COUNT // 2
        inputs["end_at_step"] = STEP_COUNT // 2 if inputs["return_with_leftover_noise"] == "enable" else STEP_COUNT


def reduce_graph(graph: Graph, declarations: dict[str, Any]) -> None:
    """Edit `graph` in place. `declarations` is the server's /object_info.

    Each module's `OVERRIDES` is applied after the general rules. It maps a node type to a dict of input values, or to a
    function of the graph and the node id.
    """
    for node in graph.values():
        _reduce_numeric_inputs(node, declarations[node["class_type"]])
        _rescale_step_range(node)
    for module in _OVERRIDE_MODULES:
        for node_id, node in list(graph.items()):
            override = module.OVERRIDES.get(node["class_type"])
            if callable(override):
                override(graph, node_id)
            elif override:
                node["inputs"] |= override
