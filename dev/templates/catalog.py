"""Reads the official templates and their index."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

SAMPLERS = {"KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced"}
DENOISER_LOADERS = {"UNETLoader", "CheckpointLoaderSimple", "ImageOnlyCheckpointLoader"}
_FRONTEND_NODE_TYPES = {"Note", "MarkdownNote", "Reroute", "PrimitiveNode"}


@dataclass(frozen=True)
class Template:
    name: str
    category: str
    media_type: str  # of the category: "image", "video", "audio", "3d" or "llm"
    usage: int
    workflow: dict[str, Any] = field(compare=False, repr=False)

    def list_nodes(self) -> list[dict[str, Any]]:
        """Return the nodes of the root graph and of all subgraphs, without the subgraph instances."""
        subgraphs = self.workflow.get("definitions", {}).get("subgraphs", [])
        subgraph_ids = {subgraph["id"] for subgraph in subgraphs}
        nodes = (node for graph in (self.workflow, *subgraphs) for node in graph["nodes"])
        return [node for node in nodes if node["type"] not in subgraph_ids]

    def find_missing_node_types(self, host_node_types: Collection[str]) -> set[str]:
        return {node["type"] for node in self.list_nodes()} - _FRONTEND_NODE_TYPES - set(host_node_types)

    def list_denoiser_filenames(self) -> list[str]:
        return [node["widgets_values"][0] for node in self.list_nodes() if node["type"] in DENOISER_LOADERS]


def load_templates(directory: Path | None = None, name_pattern: str = "") -> Iterator[Template]:
    """Yield each template that has a stock sampler and whose name matches `name_pattern`, once, in index order."""
    root = directory or files("comfyui_workflow_templates_json") / "templates"
    visited_names = set()
    for category in json.loads((root / "index.json").read_bytes()):
        for entry in category["templates"]:
            name = entry["name"]
            if name in visited_names or not re.search(name_pattern, name):
                continue
            visited_names.add(name)
            workflow = json.loads((root / f"{name}.json").read_bytes())
            template = Template(name, category["title"], category["type"], entry.get("usage", 0), workflow)
            if any(node["type"] in SAMPLERS for node in template.list_nodes()):
                yield template
