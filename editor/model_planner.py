"""Plans a model guard once on each path from a model to a sampler. A second one would be an error at run time."""

from collections.abc import Collection
from typing import Any

from ..guards.base import GuardSpec
from ..host.workflow.bundles import BundleIndex
from ..host.workflow.graph import Graph, InputRef, Node
from ..host.workflow.prompts import PromptOrigin, PromptOrigins
from ..host.workflow.samplers import Sampler
from ..host.workflow.sockets import MODEL, is_model_patch
from .plan import Plan

CONNECT_HINT = "Connect it, and protect the workflow again."


def _explain_missing_clip(origin: PromptOrigin | None, guard_name: str) -> str:
    if origin is None:
        return f"has no prompt connected. {CONNECT_HINT}"
    if origin.is_textless:
        return f"has no text prompt for {guard_name} to steer."
    source = f"node #{origin.node.id}"
    return f"gets its prompt from {source}, which has no CLIP or prompt connected that {guard_name} could use."


class _ModelPlanner:
    def __init__(self, guard: GuardSpec[Any], graph: Graph, bundles: BundleIndex, plan: Plan) -> None:
        self._guard = guard
        self._graph = graph
        self._bundles = bundles
        self._plan = plan
        self._origins = PromptOrigins(graph, bundles)
        self._covered: set[Node] = set()  # nodes whose model inputs all have a guard, or get one

    def _get_source(self, input_ref: InputRef) -> Node:
        return self._graph.nodes[input_ref.link.node_id]

    def _get_model_inputs(self, node: Node) -> list[InputRef]:
        """Return the inputs from which the models in `node`'s outputs come."""
        direct_inputs = node.get_linked_inputs(MODEL)
        is_patch = direct_inputs and is_model_patch(node.spec)
        is_repacked = any(node.types[name] in node.spec.outputs for name in self._bundles.get_model_inputs(node))
        bundle_inputs = [] if is_patch and not is_repacked else self._bundles.get_model_inputs(node)
        return [InputRef(node, name) for name in direct_inputs + bundle_inputs]

    def _keep_guard(self, node: Node) -> None:
        self._plan.keep_guard(node)
        if node.type == self._guard.node_id and "clip" not in node.links:
            self._plan.list_unprotected(node, "has no clip. Connect the one that encodes the prompt.")

    def _add_node(self, input_ref: InputRef, origin: PromptOrigin | None, takes_pipe: bool) -> None:
        if node_type := self._guard.pipe_node_id if takes_pipe else self._guard.node_id:
            self._plan.add_guard(node_type, input_ref, origin)
        else:
            reason = f"gets its model or CLIP in a pipe, which {self._guard.display_name} cannot reach."
            self._plan.list_unprotected(input_ref.node, reason)

    def _add_guard(self, input_ref: InputRef, fallback: PromptOrigin | None = None) -> None:
        """The CLIP comes from upstream of `input_ref.node`, as `fallback` does, so that the new links form no cycle."""
        is_bundle = input_ref.type != MODEL
        bundle_origin = self._origins.get_output_origin(input_ref.link) if is_bundle else None
        if bundle_origin and bundle_origin.has_clip:
            self._add_node(input_ref, None if bundle_origin.is_bundled else bundle_origin, takes_pipe=True)
            return
        origin = self._origins.get_input_origin(input_ref.node, input_ref.name)
        if not (origin and origin.has_clip) and fallback and fallback.has_clip:
            origin = fallback
        if origin and origin.has_clip:
            self._add_node(input_ref, origin, takes_pipe=is_bundle or origin.is_bundled)
        else:
            self._plan.list_unprotected(input_ref.node, _explain_missing_clip(origin, self._guard.display_name))

    def _find_guard_ancestors(self) -> set[Node]:
        """Return the nodes whose model reaches an enabled guard node that rejects an already guarded model."""
        guard_types = (self._guard.node_id, self._guard.sampler_node_id)
        ancestors: set[Node] = set()
        for node in reversed(self._graph.nodes.values()):
            if node in ancestors or (node.type in guard_types and not node.is_disabled):
                ancestors.update(map(self._get_source, self._get_model_inputs(node)))
        return ancestors

    def _find_entry_points(self, samplers: Collection[Sampler]) -> list[InputRef]:
        """Follow the samplers' bundles upstream, to where each model enters one or leaves its loader in one."""
        pending = [InputRef(sampler.node, name) for sampler in samplers for name in sampler.model_inputs]
        self._covered.update(sampler.node for sampler in samplers)
        guard_ancestors = self._find_guard_ancestors()
        entry_points = []
        for input_ref in pending:
            source = self._get_source(input_ref)
            origin = self._origins.get_output_origin(input_ref.link)
            is_repacker = source not in self._bundles.loaders and source.type != self._guard.pipe_node_id
            if input_ref.type == MODEL or source in guard_ancestors or not (is_repacker and origin and origin.has_clip):
                entry_points.append(input_ref)
            elif source not in self._covered:
                self._covered.add(source)
                pending += self._get_model_inputs(source)
        return entry_points

    def _find_upstream_guards(self) -> dict[Node, Node]:
        """Return, for each node that a guarded model passes on some path, the guard or the covered node."""
        guards: dict[Node, Node] = {}
        for node in self._graph.nodes.values():
            sources = map(self._get_source, self._get_model_inputs(node))
            upstream_guard = next((guards[source] for source in sources if source in guards), None)
            if node in self._covered or (
                node.type in self._guard.node_ids and not (node.is_disabled and upstream_guard)
            ):
                guards[node] = node
            elif upstream_guard:
                guards[node] = upstream_guard
        return guards

    def plan_guards(self, samplers: Collection[Sampler]) -> None:
        pending: list[tuple[InputRef, PromptOrigin | None]] = [
            (input_ref, None) for input_ref in self._find_entry_points(samplers)
        ]
        guards = self._find_upstream_guards()
        visited = set()
        for input_ref, fallback in pending:
            source = self._get_source(input_ref)
            is_loaded_pipe = input_ref.type != MODEL and source in self._bundles.loaders
            if source not in guards or is_loaded_pipe:
                self._add_guard(input_ref, fallback)
            elif source not in visited:
                visited.add(source)
                guard_node = guards[source]
                if guard_node is not source:
                    # Only some branches of a switch may have a guard. The others get their own.
                    clip = self._origins.get_input_origin(guard_node, "model")
                    pending += [(branch, clip) for branch in self._get_model_inputs(source)]
                elif guard_node.type in self._guard.node_ids:
                    self._keep_guard(guard_node)


def plan_model_guard(
    guard: GuardSpec[Any], graph: Graph, bundles: BundleIndex, samplers: Collection[Sampler], plan: Plan
) -> None:
    guardable_samplers = []
    for sampler in samplers:
        node = sampler.node
        if sampler.is_audio_only:
            plan.list_unprotected(node, "makes sound, and the guards are for images.")
        elif not sampler.model_inputs:
            plan.list_unprotected(node, f"has no model connected. {CONNECT_HINT}")
        elif node.type != guard.sampler_node_id:
            guardable_samplers.append(sampler)
        if source := bundles.find_model_file_source(node):
            consequence = (
                f"neither {guard.display_name} nor the check of its own images reaches"
                if sampler.saves_images
                else f"{guard.display_name} does not reach"
            )
            plan.list_unprotected(node, f"can load another model for node #{source.id}, which {consequence}.")
    _ModelPlanner(guard, graph, bundles, plan).plan_guards(guardable_samplers)
