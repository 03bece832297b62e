"""Finds the nodes that may sample. A node that is misclassified as a sampler costs only a redundant guard."""

from dataclasses import dataclass

from .bundles import BundleIndex
from .graph import Graph, Node
from .sockets import (
    CLIP,
    CONDITIONING,
    IMAGE_TYPES,
    MODEL,
    has_prompt_fields,
    has_sampled_output,
    has_sampling_settings,
    has_seed,
    is_negative,
)


@dataclass(frozen=True)
class Sampler:
    node: Node
    model_inputs: list[str]  # the linked ones: of type MODEL, or bundles that hold a model
    is_audio_only: bool  # and no image
    saves_images: bool  # it is an output node that decodes and saves what it samples


def _is_sampler(node: Node, bundles: BundleIndex) -> bool:
    """Most nodes that output a MODEL only prepare or unpack it."""
    spec = node.spec
    has_settings = has_sampling_settings(spec)
    takes_prompt = spec.has_input_type(CONDITIONING) or (spec.is_third_party and spec.has_input_type(CLIP))
    if not (bundles.get_model_inputs(node) or (spec.has_input_type(MODEL) and takes_prompt)):
        return False
    if spec.is_third_party and has_settings:
        return True
    return has_sampled_output(spec) and (has_settings or bundles.has_request(node) or not spec.has_output_type(MODEL))


def _find_audio_only_nodes(graph: Graph) -> set[Node]:
    decoders = [node for node in graph.nodes.values() if node.get_inputs_of_type("LATENT")]
    audio_nodes = graph.find_ancestors(node for node in decoders if node.spec.outputs == ("AUDIO",))
    return audio_nodes and audio_nodes - graph.find_ancestors(node for node in decoders if "IMAGE" in node.spec.outputs)


def find_samplers(graph: Graph, bundles: BundleIndex) -> dict[Node, Sampler]:
    samplers = {}
    audio_only_nodes = _find_audio_only_nodes(graph)
    for node in (node for node in graph.nodes.values() if _is_sampler(node, bundles)):
        spec = node.spec
        linked_inputs = node.get_linked_inputs(MODEL) + bundles.get_model_inputs(node)
        has_settings = has_sampling_settings(spec) or (bundles.has_request(node) and has_sampled_output(spec))
        samplers[node] = Sampler(
            node,
            model_inputs=[name for name in linked_inputs if not is_negative(name)],
            is_audio_only=node in audio_only_nodes,
            saves_images=spec.is_third_party and spec.is_output and has_settings,
        )
    return samplers


def is_unknown_sampler(node: Node, bundles: BundleIndex) -> bool:
    """Return whether `node` seems to generate, although no model and prompt are seen to reach it together."""
    spec = node.spec
    if not has_sampled_output(spec) or spec.has_input_type("GUIDER") or _is_sampler(node, bundles):
        return False
    if has_sampling_settings(spec):
        return True
    if not spec.is_third_party or spec.has_output_type(MODEL) or node in bundles.loaders:
        return False
    is_generator = spec.has_output_type(*IMAGE_TYPES) and has_prompt_fields(spec) and has_seed(spec)
    return is_generator or bundles.has_request(node) or spec.has_input_type(MODEL) or spec.has_output_type("GUIDER")
