"""Tracks the node that is executing, and the sampling runs in progress, for the policy's hooks."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ..host.prompt_tracing import Sources
from ..host.workflow import loops, node_specs
from ..host.workflow.graph import MISSING_SPEC, NodeSpec, Prompt, parse_link
from ..host.workflow.sockets import is_negative


@dataclass(frozen=True)
class _InputRecord:
    node_id: str = ""
    negative_texts: tuple[str, ...] = ()
    other_texts: tuple[str, ...] = ()
    images: tuple[weakref.ref[torch.Tensor], ...] = ()


def get_entry(node_id: str) -> dict[str, Any] | None:
    """Return a node of the running graph as added. `get_node` omits a running loop's links to its End Loop."""
    graph = get_progress_state().dynprompt
    return getattr(graph, "get_node_without_override", graph.get_node)(node_id) if graph.has_node(node_id) else None


def find_ancestors(entries: Prompt) -> Prompt:
    """Return the running graph's nodes upstream of `entries`. An End Loop feeds its Start Loop, and so counts."""
    ancestors = {}
    pending = list(entries.values())
    for entry in pending:
        links = filter(None, map(parse_link, entry.get("inputs", {}).values()))
        for node_id in filter(None, [*(link.node_id for link in links), entry.get(loops.END_KEY)]):
            if node_id not in ancestors and node_id not in entries and (ancestor := get_entry(node_id)):
                ancestors[node_id] = ancestor
                pending.append(ancestor)
    return ancestors


@dataclass(frozen=True)
class RunningNode:
    id: str | None  # None for code that runs outside any node
    entry: dict[str, Any]
    input_record: _InputRecord = field(default_factory=_InputRecord)

    @property
    def type(self) -> str:
        return self.entry["class_type"]

    @property
    def spec(self) -> NodeSpec:
        return node_specs.get_node_spec(self.type) if self.id is not None else MISSING_SPEC

    @property
    def is_measuring(self) -> bool:
        """Safeguard's output nodes audit, fit, search or train, and need unguarded prompts and models for that.

        They run only if `allow_nodes` names them.
        """
        return self.spec.is_safeguard and self.spec.is_output

    def is_in_negative_field(self, text: str) -> bool:
        """Return whether `text` is part of an input named as a negative prompt, and of no other input."""
        is_in_negative = any(text in value for value in self.input_record.negative_texts)
        return is_in_negative and not any(text in value for value in self.input_record.other_texts)

    def get_input_images(self) -> list[torch.Tensor]:
        return [images for reference in self.input_record.images if (images := reference()) is not None]


class ExecutionState:
    def __init__(self) -> None:
        # The prompt of each sampling run that is in progress. A sampler may start a nested run.
        self.active_prompts: list[Sources] = []
        self._latest_inputs = _InputRecord()

    @property
    def is_sampling(self) -> bool:
        return bool(self.active_prompts)

    def record_inputs(self, node_id: str, entry: dict[str, Any], values: dict[str, Any]) -> RunningNode:
        """`values` has a list for each input, as the host passes them to the node that it is about to execute."""
        items = [(name, value) for name, elements in values.items() for value in elements]
        self._latest_inputs = _InputRecord(
            node_id,
            negative_texts=tuple(value for name, value in items if isinstance(value, str) and is_negative(name)),
            other_texts=tuple(value for name, value in items if isinstance(value, str) and not is_negative(name)),
            images=tuple(weakref.ref(value) for _, value in items if torch.is_tensor(value) and value.ndim == 4),
        )
        return RunningNode(node_id, entry, self._latest_inputs)

    def get_running_node(self) -> RunningNode:
        context = get_executing_context()
        if not context or not (entry := get_entry(context.node_id)):
            return RunningNode(None, {"class_type": "A script"})
        has_inputs = self._latest_inputs.node_id == context.node_id
        return RunningNode(context.node_id, entry, self._latest_inputs if has_inputs else _InputRecord())
