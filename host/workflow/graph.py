"""A graph in ComfyUI's API format, with the type of each link inferred."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

ANY = "*"
MAX_NODES = 20_000
# For each core loop node, the input that an output slot forwards. Its type can change between iterations.
FORWARDED_INPUTS = {
    "StartLoop": {3: "mode.list", 4: "initial_iteration_value"},
    "LoopIteration": {3: "list_item", 4: "current_iteration_value"},
    "EndLoop": {0: "output_value"},
}
Prompt = dict[str, dict[str, Any]]


class Link(NamedTuple):
    node_id: str
    slot: int


class InputRef(NamedTuple):
    node: "Node"
    name: str

    @property
    def type(self) -> str:
        return self.node.types[self.name]

    @property
    def link(self) -> Link:
        return self.node.links[self.name]


@dataclass(frozen=True)
class NodeSpec:
    """What a class of nodes declares. A socket that takes several types has the type ANY."""

    inputs: Mapping[str, str] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    is_output: bool = False
    has_preview: bool = False  # it shows a result without being an output node
    is_remote: bool = False
    is_third_party: bool = False  # neither ComfyUI's nor Safeguard's
    is_safeguard: bool = False
    chart_slots: frozenset[int] = frozenset()  # its IMAGE outputs that hold one of Safeguard's charts
    type_defining_input: str = ""  # the input whose type its output has, if it is Safeguard's and takes several types
    bundle_types: frozenset[str] = frozenset()  # its socket types that only third-party nodes output

    def get_output_name(self, slot: int) -> str:
        return self.output_names[slot] if 0 <= slot < len(self.output_names) else ""

    def has_input_type(self, *types: str) -> bool:
        return not set(types).isdisjoint(self.inputs.values())

    def has_output_type(self, *types: str) -> bool:
        return not set(types).isdisjoint(self.outputs)


MISSING_SPEC = NodeSpec()


@dataclass(eq=False)
class Node:
    id: str
    type: str
    spec: NodeSpec
    inputs: Mapping[str, Any]
    links: dict[str, Link]
    is_disabled: bool  # bypassed or muted in the editor
    types: dict[str, str] = field(default_factory=dict)  # of its inputs
    passthrough_type: str = ANY  # the inferred type of its outputs that are declared as ANY
    entry: Mapping[str, Any] = field(default_factory=dict)  # as in the prompt, with the keys that the host adds

    def get_inputs_of_type(self, socket_type: str) -> list[str]:
        return [name for name, input_type in self.types.items() if input_type == socket_type]

    def get_linked_inputs(self, *types: str) -> list[str]:
        return [name for name in self.links if self.types[name] in types]

    def get_output_type(self, slot: int) -> str:
        declared = self.spec.outputs[slot] if 0 <= slot < len(self.spec.outputs) else ANY
        return self.passthrough_type if declared == ANY else declared


def parse_link(value: Any) -> Link | None:
    match value:
        case list([str(node_id), int(slot)]):
            return Link(node_id, slot)
    return None


def _parse_node(node_id: str, entry: Any, get_node_spec: Callable[[str], NodeSpec], prompt: Prompt) -> Node:
    if not isinstance(entry, dict) or not isinstance(inputs := entry.get("inputs", {}), dict):
        raise ValueError(f"Node {node_id!r} is not in ComfyUI's API format. Export the workflow again.")
    links = {name: link for name, value in inputs.items() if (link := parse_link(value)) and link.node_id in prompt}
    class_type = str(entry.get("class_type"))
    return Node(node_id, class_type, get_node_spec(class_type), inputs, links, bool(entry.get("off")), entry=entry)


class Graph:
    def __init__(self, prompt: Prompt, get_node_spec: Callable[[str], NodeSpec]) -> None:
        if len(prompt) > MAX_NODES:
            raise ValueError(f"The graph has {len(prompt):,} nodes. Split it into parts of at most {MAX_NODES:,}.")
        nodes = {node_id: _parse_node(node_id, entry, get_node_spec, prompt) for node_id, entry in prompt.items()}
        sources = {node.id: [link.node_id for link in node.links.values()] for node in nodes.values()}
        try:
            # Each node comes after its sources, so one pass determines any property that propagates along the links.
            self.nodes = {node_id: nodes[node_id] for node_id in TopologicalSorter(sources).static_order()}
        except CycleError as error:
            raise ValueError(f"The links through node {error.args[1][0]!r} form a loop. Remove one of them.") from error
        for node in self.nodes.values():
            self._infer_types(node)

    def _infer_types(self, node: Node) -> None:
        inferred_types = set()
        for name in node.inputs:
            declared_type = node.spec.inputs.get(name, ANY)
            if declared_type != ANY:
                node.types[name] = declared_type
            elif link := node.links.get(name):
                node.types[name] = self.nodes[link.node_id].get_output_type(link.slot)
                inferred_types.add(node.types[name])
        if node.spec.type_defining_input:
            node.passthrough_type = node.types.get(node.spec.type_defining_input, ANY)
        elif len(inferred_types) == 1 and node.spec is not MISSING_SPEC and node.type not in FORWARDED_INPUTS:
            node.passthrough_type = inferred_types.pop()

    def get_source(self, node: Node, input_name: str) -> Node | None:
        link = node.links.get(input_name)
        return self.nodes[link.node_id] if link else None

    def find_ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """Return `nodes` and all nodes that they depend on."""
        ancestors = set(nodes)
        for node in reversed(self.nodes.values()):
            if node in ancestors:
                ancestors.update(self.nodes[link.node_id] for link in node.links.values())
        return ancestors
