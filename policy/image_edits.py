"""Finds the inputs at which a new image is first edited. After an edit, a check may no longer recognize its content."""

import re
from collections.abc import Collection

from ..host.workflow.graph import ANY, FORWARDED_INPUTS, Graph, InputRef, Link, Node
from ..host.workflow.loops import LoopIndex, is_boundary_input
from ..host.workflow.outputs import SILENT_OUTPUT_NODES
from ..host.workflow.sockets import PRIMITIVE_TYPES

_TEXT_INPUT = re.compile("text|caption|label|title|watermark", re.IGNORECASE)
# These leave rendered text as legible as it was.
_TEXT_PRESERVING_NODES = frozenset(
    (
        "SplitImageWithAlpha",
        "ImageScaleBy",
        "ImageScaleToTotalPixels",
        "ImageUpscaleWithModel",
        "ImageFromBatch",
        "RepeatImageBatch",
        "ComfySwitchNode",
        "CreateVideo",
        *SILENT_OUTPUT_NODES,
    )
)


def _may_add_text(node: Node) -> bool:
    """Return whether `node` decodes, loads or overlays an image, and so can bring rendered text into the graph."""
    has_text_input = any(_TEXT_INPUT.search(name) for name in node.get_inputs_of_type("STRING"))
    is_source = node.get_inputs_of_type("LATENT") or not node.get_linked_inputs("IMAGE", ANY)
    is_exempt = node.type == "EmptyImage" or node.spec.is_safeguard
    return bool(is_source or has_text_input) and not is_exempt


def find_first_edits(graph: Graph, samplers: Collection[Node]) -> list[InputRef]:
    """Return where a new image enters a node that might mirror, stretch, cut up or cover its rendered text."""
    loops = LoopIndex(graph)
    unedited: set[Link] = set()
    edits: dict[InputRef, None] = {}

    def visit_node(node: Node) -> None:
        outputs = [Link(node.id, slot) for slot in range(len(node.spec.outputs))]
        inputs = [
            InputRef(node, name)
            for name in node.get_linked_inputs("IMAGE", ANY)
            if node.links[name] in unedited and not is_boundary_input(node, name)
        ]
        is_source = node.spec.has_output_type("IMAGE") and (node in samplers or _may_add_text(node))
        is_preserving = node.type in _TEXT_PRESERVING_NODES
        if node.type in FORWARDED_INPUTS:
            unedited.update(link for link in outputs if unedited & {*loops.get_forwarded_links(node, link.slot)})
        elif is_source or (inputs and is_preserving):
            unedited.update(outputs)
        # Those of Safeguard's nodes that take an image are checks.
        if not (is_preserving or node.spec.is_safeguard or set(node.spec.outputs) <= set(PRIMITIVE_TYPES)):
            edits.update(dict.fromkeys(inputs))

    def run_pass() -> int:
        for node in graph.nodes.values():
            visit_node(node)
        return len(unedited) + len(edits)

    loops.run_to_fixpoint(run_pass)
    return list(edits)
