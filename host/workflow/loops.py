"""ComfyUI's core loops: the values that cross their boundaries, and the nodes that their bodies hold.

The host's validation stores the body's node ids and the End Loop's id in each Start Loop's entry. At run time, Start
Loop expands into one copy of the body per iteration.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .graph import FORWARDED_INPUTS, Graph, Link, Node, Prompt, parse_link

START = "StartLoop"
BODY_KEY = "_loop_body"
END_KEY = "_loop_end"
NEXT_VALUE_INPUT = "next_iteration_value"
MAX_PASS_COUNT = 32

_CARRIED_VALUE_SLOT = 4
_ITERATION = "LoopIteration"
# Only Start Loop may create these: they print any value, and pass any value to an End Loop without a link.
INTERNAL_TYPES = ("LoopProgress", "LoopResult")
_ORDERING_INPUT_PREFIXES = ("termination", "dependency")


@dataclass(frozen=True)
class Loop:
    start: Node
    end: Node
    body_ids: frozenset[str]


def _parse_loop(graph: Graph, start: Node) -> Loop | None:
    end_id = start.entry.get(END_KEY)
    body_ids = start.entry.get(BODY_KEY)
    if not (isinstance(end_id, str) and end_id in graph.nodes and isinstance(body_ids, list)):
        return None
    return Loop(start, graph.nodes[end_id], frozenset(filter(graph.nodes.__contains__, map(str, body_ids))))


def is_boundary_input(node: Node, name: str) -> bool:
    """Return whether input `name` of a loop node forwards its value unchanged, or only orders the execution."""
    if node.type not in FORWARDED_INPUTS:
        return False
    is_forwarded = name == NEXT_VALUE_INPUT or name in FORWARDED_INPUTS[node.type].values()
    return is_forwarded or name.startswith(_ORDERING_INPUT_PREFIXES)


class LoopIndex:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._by_start = {node: loop for node in graph.nodes.values() if (loop := _parse_loop(graph, node))}

    def get_forwarded_links(self, node: Node, slot: int) -> list[Link]:
        """Return the links whose values output `slot` of a loop node forwards, in any iteration."""
        links = [node.links.get(FORWARDED_INPUTS.get(node.type, {}).get(slot, ""))]
        if slot == _CARRIED_VALUE_SLOT and (loop := self._by_start.get(node)):
            links.append(loop.end.links.get(NEXT_VALUE_INPUT))
        return [link for link in links if link]

    def run_to_fixpoint(self, run_pass: Callable[[], int]) -> None:
        """Repeat `run_pass`, which returns the size of a growing result, since a carried value flows backward."""
        size = run_pass()
        if not self._by_start:
            return
        for _ in range(MAX_PASS_COUNT):
            previous_size = size
            size = run_pass()
            if size == previous_size:
                return
        raise ValueError(f"A value is carried through more than {MAX_PASS_COUNT} loops in a row. Use fewer loops.")

    def find_executed_nodes(self, outputs: Iterable[Node]) -> set[Node]:
        """Return `outputs` and their ancestors. A Start Loop among them also runs its whole body and its End Loop."""
        executed = set(outputs)

        def run_pass() -> int:
            for loop in (loop for loop in self._by_start.values() if loop.start in executed):
                executed.update([loop.end, *(self._graph.nodes[node_id] for node_id in loop.body_ids)])
            executed.update(self._graph.find_ancestors(executed))
            return len(executed)

        self.run_to_fixpoint(run_pass)
        return executed

    def update_bodies(self, prompt: Prompt, inserted_sources: Mapping[str, str]) -> None:
        """Add each inserted node to the bodies that hold its source. `inserted_sources` maps its id to the source's."""
        inserted_ids = defaultdict(list)
        for inserted_id, source_id in inserted_sources.items():
            inserted_ids[source_id].append(inserted_id)
        for node in (node for node in self._graph.nodes.values() if node.id in prompt):
            if loop := self._by_start.get(node):
                body_ids = list(filter(prompt.__contains__, loop.body_ids))
                body_ids += [node_id for source_id in (node.id, *body_ids) for node_id in inserted_ids[source_id]]
                prompt[node.id][BODY_KEY] = sorted(body_ids)
            else:
                # Values that came with the request and were not analyzed. The host fails on their absence.
                prompt[node.id].pop(BODY_KEY, None)
                prompt[node.id].pop(END_KEY, None)


def is_unrolled_body(expansion: Prompt, get_entry: Callable[[str], Mapping[str, Any] | None]) -> bool:
    """Return whether `expansion` only repeats nodes of the running graph, which `get_entry` returns by id.

    Such copies keep the policy's nodes in front of the same inputs, so they need no rewriting.
    """

    def get_original_id(node_id: str) -> Any:
        return expansion[node_id].get("override_display_id") if node_id in expansion else node_id

    def is_same_input(copied: Any, original: Any) -> bool:
        if link := parse_link(copied):
            return parse_link(original) == (get_original_id(link.node_id), link.slot)
        return copied is original or bool(copied == original)

    def is_copy(node_id: str) -> bool:
        entry = expansion[node_id]
        original = get_entry(get_original_id(node_id))
        if original is None or original["class_type"] != entry["class_type"]:
            return False
        inputs = entry.get("inputs", {})
        original_inputs = original.get("inputs", {})
        # The host's graph builder omits an input whose value is None.
        names = inputs.keys() | original_inputs.keys()
        return all(is_same_input(inputs.get(name), original_inputs.get(name)) for name in names)

    generated_types = (_ITERATION, *INTERNAL_TYPES)
    return all(entry["class_type"] in generated_types or is_copy(node_id) for node_id, entry in expansion.items())
