"""Runs "Protect this workflow" on ComfyUI's templates, and verifies the result independently of the planner.

The verification reads the editor's API export of the graph, and identifies the stock samplers by node type.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..browser import Editor, Workflow
from ..client import Graph
from .catalog import SAMPLERS
from .graphs import Link, get_links

CASG_NODE_TYPE = "SafeguardCASG"
TEXT_CHECK_NODE_TYPE = "SafeguardTextCheck"
# By guard: the input that it passes through to its first output, and the type of every input that must be linked.
_PASS_THROUGH_INPUTS = {CASG_NODE_TYPE: "model", TEXT_CHECK_NODE_TYPE: "images"}
_REQUIRED_INPUT_TYPES = {CASG_NODE_TYPE: {"model": "MODEL", "clip": "CLIP"}, TEXT_CHECK_NODE_TYPE: {"images": "IMAGE"}}
_UNKNOWN_OUTPUT_TYPES = ("COMFY_MATCHTYPE_V3", None)
_PROTECT_SCRIPT = """async () => {
    const scriptUrl = (await app.api.getExtensions()).find((url) => url.endsWith("/protect.js"));
    const { protect } = await import(scriptUrl);
    return (await protect()).left;
}"""
# Enables all bypassed and muted nodes, and returns a function that restores their modes.
_ENABLE_ALL_NODES_SCRIPT = """() => {
    const nodes = [app.rootGraph, ...app.rootGraph.subgraphs.values()].flatMap((graph) => graph.nodes);
    const modes = nodes.map((node) => node.mode);
    nodes.forEach((node) => (node.mode = 0));
    return () => nodes.forEach((node, index) => (node.mode = modes[index]));
}"""


@dataclass(frozen=True)
class ProtectedGraph:
    graph: Graph  # the editor's export, which omits bypassed and muted nodes
    warnings: list[dict[str, str]]  # "node" and "why" for each node that Protect named

    def list_warnings(self) -> list[str]:
        """Return the warnings about nodes in `graph`."""
        return [
            f"{self.graph[warning['node']].get('class_type')} {warning['node']} {warning['why']}"
            for warning in self.warnings
            if warning["node"] in self.graph
        ]


@dataclass(frozen=True)
class ProtectEvaluation:
    unguarded_nodes: list[str]  # samplers and image outputs without a guard
    warnings: list[str]  # the nodes that Protect reported as unguarded, with its reasons
    errors: list[str]  # incorrect links, and any other change to the workflow
    protected: ProtectedGraph = field(default_factory=lambda: ProtectedGraph({}, []), compare=False)


def protect_workflow(editor: Editor, workflow: Workflow) -> ProtectedGraph:
    editor.replace_workflow(workflow)
    warnings = editor.page.evaluate(_PROTECT_SCRIPT)
    editor.close_toasts()
    return ProtectedGraph(editor.export_graph(), warnings)


def _get_output_type(graph: Graph, declarations: dict[str, Any], link: Link) -> Any:
    declaration = declarations.get(graph[link[0]].get("class_type", ""))
    return declaration["output"][link[1]] if declaration else None


def find_unguarded_nodes(graph: Graph, declarations: dict[str, Any]) -> Iterator[str]:
    """Yield the id of each sampler without CASG, and of each image or video output without the text check."""

    def is_fed_by(node_id: str, input_name: str, guard_type: str) -> bool:
        link = get_links(graph[node_id]).get(input_name)
        return link is not None and (graph[link[0]].get("class_type"), link[1]) == (guard_type, 0)

    for node_id, node in graph.items():
        node_type = node.get("class_type", "")
        links = get_links(node)
        if node_type in SAMPLERS and not is_fed_by(links.get("guider", [node_id])[0], "model", CASG_NODE_TYPE):
            yield node_id
        if not declarations.get(node_type, {}).get("output_node"):
            continue
        if {"images", "video"} & declarations[node_type]["input"].get("required", {}).keys() and not links:
            yield node_id
        for name, link in links.items():
            is_image = name.startswith("image") or _get_output_type(graph, declarations, link) == "IMAGE"
            frames_input = (link[0], "images") if name == "video" else (node_id, name)
            if (is_image or name == "video") and not is_fed_by(*frames_input, TEXT_CHECK_NODE_TYPE):
                yield node_id


def _get_links_without_guards(graph: Graph) -> dict[str, dict[str, Link]]:
    """Return the links of all nodes other than guards, by node id, as they would be with the guards bypassed."""

    def bypass_guard(link: Link) -> Link:
        source_node = graph[link[0]]
        input_name = _PASS_THROUGH_INPUTS.get(source_node.get("class_type", ""))
        return get_links(source_node).get(input_name, link) if input_name else link

    return {
        node_id: {name: bypass_guard(link) for name, link in get_links(node).items()}
        for node_id, node in graph.items()
        if node.get("class_type") not in _PASS_THROUGH_INPUTS
    }


class ProtectEvaluator:
    """Runs Protect on workflows in `editor`, and verifies the results. `declarations` is the server's /object_info."""

    def __init__(self, editor: Editor, declarations: dict[str, Any]) -> None:
        self.editor = editor
        self.declarations = declarations

    def _can_carry_type(self, graph: Graph, link: Link, socket_type: str) -> bool:
        return _get_output_type(graph, self.declarations, link) in (socket_type, *_UNKNOWN_OUTPUT_TYPES)

    def _find_prompt_clip_links(self, graph: Graph, node_id: str) -> Iterator[Link]:
        """Yield the `clip` links upstream of the positive conditioning of `node_id`."""
        for name, link in get_links(graph[node_id]).items():
            if name == "clip":
                yield link
            elif self._can_carry_type(graph, link, "CONDITIONING") and "negative" not in name:
                yield from self._find_prompt_clip_links(graph, link[0])

    def describe_unguarded_nodes(self, graph: Graph) -> Iterator[str]:
        for node_id in find_unguarded_nodes(graph, self.declarations):
            yield f"{graph[node_id]['class_type']} {node_id}"

    def _find_link_errors(self, graph: Graph) -> Iterator[str]:
        for node_id, node in graph.items():
            for input_name, (source_id, _) in get_links(node).items():
                expected_types = _REQUIRED_INPUT_TYPES.get(graph[source_id].get("class_type", ""), {})
                for guard_input, expected_type in expected_types.items():
                    link = get_links(graph[source_id]).get(guard_input)
                    is_casg_clip = guard_input == "clip" and input_name == "model"
                    if not link or not self._can_carry_type(graph, link, expected_type):
                        yield f"Guard {source_id} has no {expected_type} link"
                    elif is_casg_clip and link not in self._find_prompt_clip_links(graph, node_id):
                        yield f"Guard {source_id} has a different CLIP than the prompt of node {node_id}"

    def __call__(self, workflow: Workflow) -> ProtectEvaluation:
        """Protect `workflow`, and verify it after saving and reloading, with all bypassed and muted nodes enabled."""
        page = self.editor.page
        self.editor.replace_workflow(workflow)
        restore_modes = page.evaluate_handle(_ENABLE_ALL_NODES_SCRIPT)
        original_graph = self.editor.export_graph()
        restore_modes.evaluate("(restore) => restore()")

        protect_warnings = page.evaluate(_PROTECT_SCRIPT)
        protected_workflow = self.editor.serialize_workflow()
        page.evaluate(_PROTECT_SCRIPT)
        errors = []
        if self.editor.serialize_workflow() != protected_workflow:
            errors.append("A second run of Protect changed the workflow")
        self.editor.close_toasts()

        self.editor.replace_workflow(protected_workflow)
        protected = ProtectedGraph(self.editor.export_graph(), protect_warnings)
        page.evaluate(_ENABLE_ALL_NODES_SCRIPT)
        full_graph = self.editor.export_graph()
        if _get_links_without_guards(full_graph) != _get_links_without_guards(original_graph):
            errors.append("Links between other nodes changed")
        errors += self._find_link_errors(full_graph)
        warning_lines = [f"{warning['node']} {warning['why']}" for warning in protect_warnings]
        return ProtectEvaluation(list(self.describe_unguarded_nodes(full_graph)), warning_lines, errors, protected)
