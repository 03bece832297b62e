"""Decides which guards "Protect this workflow" adds to a graph, and which nodes it lists as unprotected."""

from typing import Any

from ..guards import registry
from ..guards.base import GuardSpec, Stage
from ..host.workflow.bundles import BundleIndex
from ..host.workflow.graph import ANY, MISSING_SPEC, Graph, Node
from ..host.workflow.outputs import SILENT_OUTPUT_NODES
from ..host.workflow.samplers import Sampler, find_samplers, is_unknown_sampler
from ..host.workflow.sockets import IMAGE_TYPES, MODEL, VAE
from .image_planner import plan_image_guard
from .model_planner import CONNECT_HINT, plan_model_guard
from .plan import Plan


def _find_broadcast_types(graph: Graph) -> set[str]:
    """Return the types that enter nodes such as Use Everywhere, which link them to unlinked inputs only at queueing."""
    return {
        node.types[name]
        for node in graph.nodes.values()
        if node.spec.is_third_party and not (node.spec.outputs or node.spec.is_output)
        for name in node.links
        if node.spec.inputs.get(name, ANY) == ANY
    }


def _find_unlinked_inputs(node: Node, types: set[str]) -> list[str]:
    return [name for name, input_type in node.spec.inputs.items() if input_type in types and name not in node.links]


def _get_guarded_types(sampler: Sampler) -> set[str]:
    """Return the types of the sampler's inputs that need a guard. A sampler without a model is listed elsewhere."""
    model_types = {MODEL} if sampler.model_inputs else set()
    return model_types | {VAE} if sampler.saves_images else model_types


def _is_saver(node: Node) -> bool:
    is_exempt = node.spec.is_safeguard or node.type in SILENT_OUTPUT_NODES
    return node.spec.is_output and node.spec.has_input_type(*IMAGE_TYPES) and not is_exempt


def _get_added_guards(stage: Stage) -> list[GuardSpec[Any]]:
    return [guard for guard in registry.get_specs(stage) if guard.is_added_by_protect]


def _list_unguardable_nodes(graph: Graph, bundles: BundleIndex, samplers: dict[Node, Sampler], plan: Plan) -> None:
    broadcast_types = _find_broadcast_types(graph)
    guard_names = " and ".join(guard.display_name for guard in _get_added_guards(Stage.MODEL))
    for node in graph.nodes.values():
        unlinked_inputs = []
        if node.spec is MISSING_SPEC:
            plan.list_unprotected(node, "is not installed. Install it, and protect the workflow again.")
        elif node.spec.is_remote and node.spec.has_output_type(*IMAGE_TYPES):
            plan.list_unprotected(node, f"generates on another server, out of {guard_names}'s reach.")
        elif is_unknown_sampler(node, bundles):
            reason = f"seems to sample, but gets no ComfyUI model and prompt that {guard_names} could guard."
            plan.list_unprotected(node, reason)
        elif node in samplers:
            unlinked_inputs = _find_unlinked_inputs(node, broadcast_types & _get_guarded_types(samplers[node]))
        elif _is_saver(node) and not node.get_linked_inputs(*IMAGE_TYPES):
            plan.list_unprotected(node, "has no image or video connected. Connect one, and protect the workflow again.")
        elif _is_saver(node):
            unlinked_inputs = _find_unlinked_inputs(node, broadcast_types & {*IMAGE_TYPES})
        for name in unlinked_inputs:
            plan.list_unprotected(node, f"may get its {name} only when the workflow is queued. {CONNECT_HINT}")


def build_plan(graph: Graph) -> Plan:
    plan = Plan()
    bundles = BundleIndex(graph)
    samplers = find_samplers(graph, bundles)
    _list_unguardable_nodes(graph, bundles, samplers, plan)
    for guard in _get_added_guards(Stage.MODEL):
        plan_model_guard(guard, graph, bundles, samplers.values(), plan)
    for guard in _get_added_guards(Stage.IMAGE):
        plan_image_guard(guard, graph, bundles, samplers, plan)
    return plan
