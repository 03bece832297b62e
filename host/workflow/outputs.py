"""Finds the inputs through which an image leaves a graph."""

from collections.abc import Container

from .graph import Graph, InputRef, Node
from .sockets import IMAGE_TYPES, PRIMITIVE_TYPES, VAE

MAX_CHECK_CHAIN_LENGTH = 16  # Keeps the analysis linear. A check further upstream is repeated.
# Third-party nodes that are output nodes only so that they always run. They show at most a number.
SILENT_OUTPUT_NODES = frozenset(
    ("easy cleanGpuUsed", "easy clearCacheAll", "easy imageSize", "easy imagePixelPerfect", "MathExpression|pysssss")
)


def get_published_inputs(node: Node) -> list[InputRef]:
    """Return the inputs of an output node that could hold an image: all but text, numbers and audio."""
    if node.type in SILENT_OUTPUT_NODES:
        return []
    return [
        InputRef(node, name)
        for name, input_type in node.types.items()
        if input_type in IMAGE_TYPES or (input_type not in PRIMITIVE_TYPES and name in node.links)
    ]


def decodes_latent_input(graph: Graph, input_ref: InputRef) -> bool:
    """Return whether a third-party saver gets a latent at `input_ref`, and a VAE for it. Video Combine accepts that."""
    link = input_ref.node.links.get(input_ref.name)
    is_latent = link is not None and graph.nodes[link.node_id].get_output_type(link.slot) == "LATENT"
    return (
        is_latent
        and input_ref.type == "IMAGE"
        and input_ref.node.spec.is_third_party
        and bool(input_ref.node.get_linked_inputs(VAE))
    )


def find_check_chain(graph: Graph, input_ref: InputRef, check_types: Container[str]) -> list[Node]:
    """Return the uninterrupted chain of `check_types` nodes that feeds `input_ref`, from the nearest one upstream.

    A check takes its value at its first input, and outputs the checked value at slot 0.
    """
    chain: list[Node] = []
    link = input_ref.node.links.get(input_ref.name)
    while (
        link
        and link.slot == 0
        and graph.nodes[link.node_id].type in check_types
        and len(chain) < MAX_CHECK_CHAIN_LENGTH
    ):
        check = graph.nodes[link.node_id]
        chain.append(check)
        if len(check.get_linked_inputs("IMAGE")) > 1:  # It may output an image that the checks upstream never saw.
            break
        link = check.links.get(next(iter(check.spec.inputs), ""))
    return chain
