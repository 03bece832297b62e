"""Hashes each node of a graph together with its ancestors."""

import hashlib
import json
from typing import Any

from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import is_link


class Signatures(dict[str, str]):
    """Maps a node's id to its hash, which is computed on first access. Ids and titles do not enter the hash."""

    def __init__(self, graph: DynamicPrompt) -> None:
        self._graph = graph

    def _get_links(self, node_id: str) -> dict[str, Any]:
        inputs = self._graph.get_node(node_id).get("inputs", {})
        return {name: value for name, value in inputs.items() if is_link(value) and self._graph.has_node(value[0])}

    def get_input_signatures(self, node_id: str) -> dict[str, str]:
        """Return, for each linked input of the node, the signature and the output slot of its source."""
        return {name: f"{self[source_id]} {slot}" for name, (source_id, slot) in self._get_links(node_id).items()}

    def _compute_signature(self, node_id: str) -> str:
        node = self._graph.get_node(node_id)
        description = [node["class_type"], node.get("inputs", {}) | self.get_input_signatures(node_id)]
        text = json.dumps(description, sort_keys=True, default=lambda value: type(value).__name__)
        return hashlib.sha256(text.encode()).hexdigest()

    def __missing__(self, target_id: str) -> str:
        # Iterative, since a chain of nodes may be deeper than Python's stack. "" marks a node that is in progress.
        stack = [target_id]
        while stack:
            node_id = stack[-1]
            if node_id not in self:
                self[node_id] = ""
                stack += [source_id for source_id, _ in self._get_links(node_id).values() if source_id not in self]
                continue
            stack.pop()
            if not self[node_id]:
                self[node_id] = self._compute_signature(node_id)
        return self[target_id]
