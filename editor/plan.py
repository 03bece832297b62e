"""The result of "Protect this workflow", as `POST /safeguard/plan` returns it."""

from dataclasses import dataclass, field
from typing import Any

from ..host.workflow.graph import InputRef, Node
from ..host.workflow.prompts import PromptOrigin


@dataclass
class Plan:
    # By input and guard. The value is where the guard gets its CLIP. Guards on one input are chained in this order.
    additions: dict[tuple[InputRef, str], PromptOrigin | None] = field(default_factory=dict)
    existing_guards: dict[Node, None] = field(default_factory=dict)  # the graph's guard nodes that it relies on
    unprotected: dict[Node, dict[str, None]] = field(default_factory=dict)  # with the reasons

    def add_guard(self, guard: str, input_ref: InputRef, clip: PromptOrigin | None = None) -> None:
        self.additions.setdefault((input_ref, guard), clip)

    def keep_guard(self, node: Node) -> None:
        self.existing_guards[node] = None

    def list_unprotected(self, node: Node, reason: str) -> None:
        self.unprotected.setdefault(node, {})[reason] = None

    def to_report(self) -> dict[str, Any]:
        return {
            "add": [
                {
                    "guard": guard,
                    "node": input_ref.node.id,
                    "input": input_ref.name,
                    "clip": clip and [clip.node.id, clip.clip_socket],
                }
                for (input_ref, guard), clip in self.additions.items()
            ],
            "keep": [node.id for node in self.existing_guards],
            "left": [{"node": node.id, "why": " It ".join(reasons)} for node, reasons in self.unprotected.items()],
        }
