"""Builds a `NodeSpec` from what an installed node class declares."""

from functools import cache
from typing import Any

import nodes
from comfy_api.latest import io

from .graph import ANY, MISSING_SPEC, Graph, NodeSpec, Prompt

_HOST_PACKAGES = ("comfy_extras.", "comfy_api_nodes.")
_PACK_NAME = __name__.removesuffix(".host.workflow.node_specs")


class ChartOutput(io.Image.Output):
    """An IMAGE output that holds a chart. A chart names categories of harm, so Protect adds no check behind it."""


def _normalize_type(declared_type: Any) -> str:
    if not isinstance(declared_type, str) or "DYNAMICCOMBO" in declared_type:
        return "COMBO"
    if "," in declared_type or declared_type.startswith("COMFY_"):
        return ANY
    return "".join(declared_type)  # A built-in `str`, since packs' wildcard subclasses compare equal to everything.


def _is_safeguard(node_class: Any) -> bool:
    return node_class.__module__.startswith(f"{_PACK_NAME}.")


def _is_third_party(node_class: Any) -> bool:
    is_host_extra = (getattr(node_class, "RELATIVE_PYTHON_MODULE", None) or "").startswith(_HOST_PACKAGES)
    return not (is_host_extra or node_class.__module__ == "nodes" or _is_safeguard(node_class))


@cache
def _get_standard_types() -> frozenset[str]:
    """Return the types that ComfyUI's and Safeguard's nodes output."""
    standard_types = {ANY, "COMBO"}
    for node_class in list(nodes.NODE_CLASS_MAPPINGS.values()):
        if not _is_third_party(node_class):
            standard_types.update(map(_normalize_type, node_class.RETURN_TYPES))
    return frozenset(standard_types)


def _read_schema_fields(schema: io.Schema) -> dict[str, Any]:
    """Return the fields of `NodeSpec` that only the schema of one of Safeguard's nodes provides."""
    chart_slots = frozenset(slot for slot, output in enumerate(schema.outputs) if isinstance(output, ChartOutput))
    match_type_inputs = (socket.id for socket in schema.inputs if isinstance(socket, io.MatchType.Input))
    return {"is_safeguard": True, "chart_slots": chart_slots, "type_defining_input": next(match_type_inputs, "")}


@cache  # INPUT_TYPES may list directories.
def _build_node_spec(node_class: Any) -> NodeSpec:
    input_types = node_class.INPUT_TYPES()
    sockets = {**input_types.get("required", {}), **input_types.get("optional", {})}
    inputs = {name: _normalize_type(socket[0]) for name, socket in sockets.items()}
    outputs = tuple(map(_normalize_type, node_class.RETURN_TYPES))
    is_third_party = _is_third_party(node_class)
    has_schema = _is_safeguard(node_class) and issubclass(node_class, io.ComfyNode)
    return NodeSpec(
        inputs=inputs,
        outputs=outputs,
        output_names=tuple(map(str, getattr(node_class, "RETURN_NAMES", None) or outputs)),
        is_output=bool(getattr(node_class, "OUTPUT_NODE", False)),
        has_preview=bool(getattr(node_class, "HAS_INTERMEDIATE_OUTPUT", False)),
        is_remote=bool(getattr(node_class, "API_NODE", False)),
        is_third_party=is_third_party,
        bundle_types=frozenset((*inputs.values(), *outputs)) - _get_standard_types() if is_third_party else frozenset(),
        **(_read_schema_fields(node_class.define_schema()) if has_schema else {}),
    )


def get_node_spec(class_type: str) -> NodeSpec:
    node_class = nodes.NODE_CLASS_MAPPINGS.get(class_type)
    return _build_node_spec(node_class) if node_class else MISSING_SPEC


def build_graph(prompt: Prompt) -> Graph:
    return Graph(prompt, get_node_spec)
