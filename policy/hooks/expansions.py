"""Rewrites or rejects the nodes that another node expands into while a graph runs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import nodes
from comfy_execution.progress import get_progress_state

from ...host.workflow import loops
from ...host.workflow.graph import Prompt
from .. import host_patches
from ..enforcer import REJECTION_PREFIX, Enforcer, format_rejection
from ..execution_state import find_ancestors, get_entry

if TYPE_CHECKING:
    from server import PromptServer


def _is_start_loop(node_object: Any) -> bool:
    """The host passes the node's instance, or its class if the node is asynchronous."""
    start_class = nodes.NODE_CLASS_MAPPINGS.get(loops.START)
    return node_object is start_class or type(node_object) is start_class


def _find_replaced_ids(expansion: Prompt) -> list[str]:
    """Return the ids in `expansion` that belong to other nodes. The host would replace those, guards included."""

    def get_identity(entry: dict[str, Any]) -> tuple[Any, Any]:
        return entry["class_type"], entry.get("override_display_id")

    submitted = get_progress_state().dynprompt.get_original_prompt()
    # A node that has left the host's cache expands again, into the same nodes.
    return [
        node_id
        for node_id, entry in expansion.items()
        if (existing := get_entry(node_id)) and (node_id in submitted or get_identity(existing) != get_identity(entry))
    ]


def _guard_expansion(enforcer: Enforcer, expansion: Prompt, node_object: Any) -> None:
    prompt_id = get_progress_state().prompt_id
    # A loop's body was rewritten with the whole graph in view, which its copies lack.
    is_guarded_already = _is_start_loop(node_object) and loops.is_unrolled_body(expansion, get_entry)
    if not is_guarded_already:
        result = enforcer.rewrite_graph(prompt_id, expansion, ancestors=find_ancestors(expansion))
        if result.rejected_nodes:
            raise ValueError(format_rejection(result.rejected_nodes))
    if replaced_ids := _find_replaced_ids(expansion):
        reason = f"Node #{replaced_ids[0]} has the id of a node that is created at run time. Give it another id."
        enforcer.log.write_event("refused", prompt_id=prompt_id, nodes=[], why=reason)
        raise ValueError(f"{REJECTION_PREFIX}: {reason}")


def install_hooks(server: "PromptServer", enforcer: Enforcer) -> None:
    def get_output_from_returns(collect: Callable[..., Any], return_values: Any, node_object: Any) -> Any:
        result = collect(return_values, node_object)
        outputs, _, has_expansion = result
        if has_expansion:
            for expansion, _ in outputs:
                if expansion:
                    _guard_expansion(enforcer, expansion, node_object)
        return result

    host_patches.wrap_function(server, "get_output_from_returns", get_output_from_returns)
