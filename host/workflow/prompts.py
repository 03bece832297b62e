"""Finds the CLIP that encodes each prompt, and the encoders whose prompt is only ever a negative one."""

from typing import NamedTuple

from .bundles import BundleIndex
from .graph import ANY, FORWARDED_INPUTS, Graph, Link, Node, NodeSpec
from .sockets import CLIP, CONDITIONING, is_negative, is_refiner, select_counterparts


class PromptOrigin(NamedTuple):
    """The node that makes a conditioning, and where a guard can get its CLIP."""

    node: Node
    clip_socket: str | int | None = None  # an input's name or an output's slot; None if no link can reach the CLIP
    is_bundled: bool = False  # whether that socket is a bundle that holds the CLIP

    @property
    def has_clip(self) -> bool:
        return self.clip_socket is not None

    @property
    def is_textless(self) -> bool:
        return not self.has_clip and is_textless_source(self.node.spec)


def is_textless_source(spec: NodeSpec) -> bool:
    """Return whether a node makes a conditioning without any input that could hold a prompt, as for a depth model."""
    has_text_input = spec.has_input_type(CLIP, CONDITIONING, "STRING", ANY, *spec.bundle_types)
    return spec.has_output_type(CONDITIONING) and not has_text_input


class PromptOrigins:
    """Stores one origin for each output, so that the cost is linear in the graph."""

    def __init__(self, graph: Graph, bundles: BundleIndex) -> None:
        self._bundles = bundles
        self._origins: dict[Link, PromptOrigin] = {}
        self._input_origins: dict[tuple[Node, bool, bool], PromptOrigin | None] = {}
        for node in graph.nodes.values():
            for slot in range(len(node.spec.outputs)):
                if origin := self._find_output_origin(node, slot):
                    self._origins[Link(node.id, slot)] = origin

    def get_output_origin(self, link: Link) -> PromptOrigin | None:
        return self._origins.get(link)

    def get_input_origin(self, node: Node, reference: str) -> PromptOrigin | None:
        """Return the origin of the prompt that enters `node` and belongs with its socket named `reference`."""
        key = node, is_negative(reference), is_refiner(reference)
        if key not in self._input_origins:
            self._input_origins[key] = self._find_input_origin(node, reference)
        return self._input_origins[key]

    def _find_input_origin(self, node: Node, reference: str) -> PromptOrigin | None:
        def get_origins(names: list[str]) -> list[PromptOrigin]:
            return [
                origin
                for name in select_counterparts(names, reference)
                if (origin := self.get_output_origin(node.links[name]))
            ]

        prompt_inputs = [
            name
            for name in node.get_linked_inputs(CONDITIONING, ANY)
            if node.links[name] not in self._bundles.model_links and (is_negative(reference) or not is_negative(name))
        ]
        candidates = [
            *get_origins(prompt_inputs),
            *(PromptOrigin(node, name) for name in select_counterparts(node.get_linked_inputs(CLIP), reference)),
            *get_origins(self._bundles.get_model_inputs(node)),
        ]
        return next((origin for origin in candidates if origin.has_clip), candidates[0] if candidates else None)

    def _find_output_origin(self, node: Node, slot: int) -> PromptOrigin | None:
        if node.type in FORWARDED_INPUTS:
            link = node.links.get(FORWARDED_INPUTS[node.type].get(slot, ""))
            return link and self.get_output_origin(link)
        is_pipe = Link(node.id, slot) in self._bundles.model_links
        if node.get_output_type(slot) not in (CONDITIONING, ANY) and not is_pipe:
            return None
        name = node.spec.get_output_name(slot)
        if origin := self.get_input_origin(node, name):
            return origin
        if not node.spec.has_input_type(CLIP) or node in self._bundles.loaders:
            return self._find_loaded_clip(node, name) or (
                PromptOrigin(node) if node.get_output_type(slot) != ANY else None
            )
        return None if is_pipe else PromptOrigin(node)

    def _find_loaded_clip(self, node: Node, reference: str) -> PromptOrigin | None:
        slots = {node.spec.get_output_name(slot): slot for slot, name in enumerate(node.spec.outputs) if name == CLIP}
        if names := select_counterparts(slots, reference):
            return PromptOrigin(node, slots[names[0]])
        pipe_slots = (
            slot for slot in range(len(node.spec.outputs)) if Link(node.id, slot) in self._bundles.model_links
        )
        if node in self._bundles.loaders and (slot := next(pipe_slots, None)) is not None:
            return PromptOrigin(node, slot, is_bundled=True)
        return None


def find_negative_encoders(graph: Graph) -> list[Node]:
    """Return the text encoders whose conditioning reaches nothing but inputs for a negative prompt."""
    maybe_positive: set[Link] = set()
    encoders = []
    for node in reversed(graph.nodes.values()):
        spec = node.spec
        slots = [slot for slot, output in enumerate(spec.outputs) if output in (CONDITIONING, ANY, *spec.bundle_types)]
        is_only_negative = bool(slots) and not any(Link(node.id, slot) in maybe_positive for slot in slots)
        if is_only_negative and spec.has_input_type(CLIP) and spec.outputs == (CONDITIONING,):
            encoders.append(node)
        negative_slots = [slot for slot in slots if is_negative(spec.get_output_name(slot))] or slots
        forwards_negative = any(Link(node.id, slot) in maybe_positive for slot in negative_slots)
        is_conditioning_edit = is_only_negative and spec.outputs == (CONDITIONING,)
        for name, link in node.links.items():
            if not (is_conditioning_edit or (is_negative(name) and not forwards_negative)):
                maybe_positive.add(link)
    return encoders
