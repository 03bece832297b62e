"""Plans an image guard on each path by which an image leaves a graph."""

from collections.abc import Mapping
from typing import Any

from ..guards import registry
from ..guards.base import GuardSpec, Stage
from ..guards.results import REPORT
from ..host.workflow.bundles import BundleIndex
from ..host.workflow.graph import ANY, Graph, InputRef, Link, Node
from ..host.workflow.outputs import decodes_latent_input, find_check_chain, get_published_inputs
from ..host.workflow.samplers import Sampler
from ..host.workflow.sockets import IMAGE_TYPES, VAE
from .plan import Plan

_UNREADABLE_TYPES = ("LATENT", "SVG", "MESH")


def _find_image_carriers(graph: Graph, bundles: BundleIndex) -> set[Link]:
    """Return the outputs of an unknown or third-party type that may hold an image or a latent."""
    carriers = set(bundles.model_links)
    for node in graph.nodes.values():
        if node.get_linked_inputs("LATENT", *IMAGE_TYPES) or not carriers.isdisjoint(node.links.values()):
            links = (Link(node.id, slot) for slot in range(len(node.spec.outputs)))
            carriers.update(link for link in links if link in bundles.links or node.get_output_type(link.slot) == ANY)
    return carriers


class _ImagePlanner:
    def __init__(self, guard: GuardSpec[Any], graph: Graph, bundles: BundleIndex, plan: Plan) -> None:
        self._guard = guard
        self._graph = graph
        self._bundles = bundles
        self._plan = plan
        self._check_types = {node_id for spec in registry.get_specs(Stage.IMAGE) for node_id in spec.node_ids}

    def _plan_vae_check(self, node: Node) -> None:
        """No link lies between such a node and its files, so the check goes into the VAE that it decodes with."""
        node_type = self._guard.pipe_node_id
        if not node_type:
            self._plan.list_unprotected(node, f"shows its own images, which {self._guard.display_name} cannot reach.")
            return
        input_names = node.get_linked_inputs(VAE) or self._bundles.get_model_inputs(node)
        if not input_names and not node.spec.has_input_type(VAE):
            self._plan.list_unprotected(node, "shows its own images, and takes no VAE in which they could be checked.")
        for input_ref in (InputRef(node, name) for name in input_names):
            chain = find_check_chain(self._graph, input_ref, self._check_types)
            if existing_check := next((check for check in chain if check.type == node_type), None):
                self._plan.keep_guard(existing_check)
            else:
                self._plan.add_guard(node_type, input_ref)

    def _plan_image_check(self, input_ref: InputRef, source: Node) -> None:
        if input_ref.link.slot in source.spec.chart_slots:
            return
        for check in find_check_chain(self._graph, input_ref, self._check_types):
            action = check.inputs.get("action")
            if check.type == self._guard.node_id and action in self._guard.actions and action != REPORT:
                self._plan.keep_guard(check)
                return
        self._plan.add_guard(str(self._guard.node_id), input_ref)

    def plan_guards(self, samplers: Mapping[Node, Sampler]) -> None:
        pending = []
        for node in self._graph.nodes.values():
            if not node.spec.is_output or node.spec.is_safeguard:
                continue
            if node in samplers and samplers[node].saves_images:
                self._plan_vae_check(node)
            else:
                pending += get_published_inputs(node)
        carriers = _find_image_carriers(self._graph, self._bundles)
        visited_video_sources = set()
        for input_ref in pending:
            source = self._graph.get_source(*input_ref)
            if not source:
                continue
            node = input_ref.node
            link = input_ref.link
            value_type = "LATENT" if source.get_output_type(link.slot) == "LATENT" else input_ref.type
            if decodes_latent_input(self._graph, input_ref):
                self._plan_vae_check(node)
            elif value_type == "IMAGE":
                self._plan_image_check(input_ref, source)
            elif value_type == "VIDEO":
                frame_inputs = [name for image_type in IMAGE_TYPES for name in source.get_inputs_of_type(image_type)]
                if source.spec.is_remote or not frame_inputs:
                    self._plan.list_unprotected(
                        node, "gets a finished video. Check its frames between Get Video Components and Create Video."
                    )
                elif source not in visited_video_sources:
                    visited_video_sources.add(source)
                    pending += [InputRef(source, name) for name in frame_inputs]
            elif value_type == ANY and link in carriers:
                self._plan.list_unprotected(
                    node, "gets a value of unknown type, which may be an image that is not checked."
                )
            elif value_type in _UNREADABLE_TYPES or "3D" in value_type or link in carriers:
                self._plan.list_unprotected(node, f"gets {value_type}, which cannot be checked.")


def plan_image_guard(
    guard: GuardSpec[Any], graph: Graph, bundles: BundleIndex, samplers: Mapping[Node, Sampler], plan: Plan
) -> None:
    _ImagePlanner(guard, graph, bundles, plan).plan_guards(samplers)
