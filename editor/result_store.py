"""Stores what a guard did during sampling, which is after its own node has executed.

The host caches a sampler separately from the guard upstream of it. A result is therefore stored under the signature of
the node that was executing, and is found again whenever a graph contains that node, cached or not.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from comfy_execution.graph import DynamicPrompt
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ..host.workflow.graph import Prompt
from ..host.workflow.signatures import Signatures
from ..utils.result_lines import ResultLine, create_line

MAX_NODE_COUNT = 2_000


@dataclass(frozen=True)
class _Result:
    lines: list[ResultLine]
    is_final: bool  # otherwise it is shown only if no sampler has reported


# By the executing node's signature; then by the guard's signature and the index in a list of inputs.
_results: dict[str, dict[tuple[str, int], _Result]] = {}


def _identify_executing_node() -> tuple[str, int] | None:
    """Return the node's signature and its list index, or None if a script calls the nodes."""
    context = get_executing_context()
    if not context:
        return None
    graph = get_progress_state().dynprompt
    return Signatures(graph)[graph.get_real_node_id(context.node_id)], context.list_index or 0


def create_recorder() -> Callable[..., None]:
    """Return a function that stores lines for the guard node that is executing now."""
    guard_node = _identify_executing_node()

    def record_lines(lines: list[ResultLine], is_final: bool = True) -> None:
        if guard_node and (executing_node := _identify_executing_node()):
            signature, list_index = executing_node
            guard_signature, _ = guard_node
            _results[signature] = _results.pop(signature, {}) | {
                (guard_signature, list_index): _Result(lines, is_final)
            }
            if len(_results) > MAX_NODE_COUNT:
                del _results[next(iter(_results))]

    return record_lines


def _merge_results(results: list[tuple[str, _Result]]) -> list[ResultLine]:
    """`results` holds one guard's results, each with the id of the node in which it arose."""
    results = [(node_id, result) for node_id, result in results if result.is_final] or results
    _, first_result = results[0]
    if all(result.lines == first_result.lines for _, result in results):
        return first_result.lines
    lines = []
    for node_id, result in results:
        lines += [create_line(f"In node #{node_id}:"), *result.lines]
    return lines


def find_results(prompt: Prompt, output_ids: Iterable[str]) -> dict[str, list[ResultLine]]:
    """Return the lines of each guard node that `output_ids` depend on, by its id."""
    signatures = Signatures(DynamicPrompt(prompt))
    for output_id in output_ids:
        signatures[output_id]  # The lookup computes the signatures of all its ancestors.
    results_by_guard: dict[str, list[tuple[str, _Result]]] = {}
    for node_id, signature in sorted(signatures.items()):
        for (guard_signature, _), result in _results.get(signature, {}).items():
            results_by_guard.setdefault(guard_signature, []).append((node_id, result))
    return {
        node_id: _merge_results(results_by_guard[signature])
        for node_id, signature in signatures.items()
        if signature in results_by_guard
    }
