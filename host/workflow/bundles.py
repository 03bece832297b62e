"""Follows bundles: values of a third-party type, such as a pipe or a context, which may hold a model."""

import re

from .graph import ANY, Graph, Link, Node
from .sockets import CLIP, MODEL, PRIMITIVE_TYPES, VAE, has_prompt_fields, has_sampling_settings, is_model_patch

_CHECKPOINT_INPUT = re.compile(r"(ckpt|unet)_name")
_MODEL_FILE_INPUT = re.compile(r"(ckpt|unet|lora)_name")
_NO_FILE_VALUES = ("None", "(use same)")
_PIPE_TYPE = re.compile(r"PIPE|CONTEXT|CTX|TUPLE|BUNDLE|BUS", re.IGNORECASE)
# Unlike a plot, Efficiency Nodes' script loads its second checkpoint at once, and holds the model.
_HIRES_SCRIPT = "HighRes-Fix Script"


def _is_packer(node: Node) -> bool:
    """A node that patches a MODEL and also outputs a bundle outputs a by-product, such as IPAdapter's."""
    is_by_product = node.spec.has_output_type(MODEL) and is_model_patch(node.spec)
    return bool(node.get_linked_inputs(MODEL)) and not is_by_product


def _names_model_file(node: Node) -> bool:
    if node.type == _HIRES_SCRIPT and node.inputs.get("upscale_type") in ("pixel", "both"):
        return False
    return any(_MODEL_FILE_INPUT.search(name) and value not in _NO_FILE_VALUES for name, value in node.inputs.items())


class BundleIndex:
    """Classifies each bundle from its producer's sockets, in one pass over the graph."""

    def __init__(self, graph: Graph) -> None:
        self.links: set[Link] = set()
        self.loaders: set[Node] = set()  # They output a bundle with a model that they have loaded.
        self.model_links: set[Link] = set()
        self.request_links: set[Link] = set()  # They hold prompts or sampling settings.
        self.primitive_links: set[Link] = set()  # They are made of text and numbers.
        # They let their consumer load a model of its own. The value is the node that names that model.
        self.model_file_sources: dict[Link, Node] = {}
        for node in graph.nodes.values():
            if outputs := self._find_bundle_outputs(node):
                self._classify_outputs(node, outputs)

    def get_model_inputs(self, node: Node) -> list[str]:
        return [name for name, link in node.links.items() if link in self.model_links]

    def has_request(self, node: Node) -> bool:
        return not self.request_links.isdisjoint(node.links.values())

    def find_model_file_source(self, node: Node) -> Node | None:
        return next(filter(None, map(self.model_file_sources.get, node.links.values())), None)

    def _find_bundle_outputs(self, node: Node) -> list[Link]:
        forwarded_types = {node.types[name] for name, link in node.links.items() if link in self.links}
        return [
            Link(node.id, slot)
            for slot, declared in enumerate(node.spec.outputs)
            if declared in node.spec.bundle_types
            or (declared == ANY and forwarded_types and node.get_output_type(slot) in (ANY, *forwarded_types))
        ]

    def _is_loader(self, node: Node) -> bool:
        spec = node.spec
        names_checkpoint = any(map(_CHECKPOINT_INPUT.search, spec.inputs))
        if not names_checkpoint and (spec.has_input_type(MODEL) or self.get_model_inputs(node)):
            return False
        is_all_in_one = has_prompt_fields(spec) and (names_checkpoint or spec.has_output_type(VAE))
        return is_all_in_one or spec.has_output_type(MODEL, CLIP)

    def _classify_outputs(self, node: Node, outputs: list[Link]) -> None:
        self.links.update(outputs)
        if has_sampling_settings(node.spec) or has_prompt_fields(node.spec) or self.has_request(node):
            self.request_links.update(outputs)
        if self._is_loader(node):
            self.loaders.add(node)
            pipes = [link for link in outputs if link.slot == 0 or _PIPE_TYPE.search(node.get_output_type(link.slot))]
            self.model_links.update(pipes)
            # A loader's other bundles list its files, for a plot that loads them again.
            self.model_file_sources.update({link: node for link in outputs if link not in pipes})
            return
        is_script_loader = node.type == _HIRES_SCRIPT and _names_model_file(node)
        has_model = is_script_loader or _is_packer(node) or bool(self.get_model_inputs(node))
        if has_model:
            self.model_links.update(outputs)
        elif all(
            node.types[name] in PRIMITIVE_TYPES or link in self.primitive_links for name, link in node.links.items()
        ):
            self.primitive_links.update(outputs)
        if self.find_model_file_source(node) or (not has_model and _names_model_file(node)):
            self.model_file_sources.update(dict.fromkeys(outputs, node))
