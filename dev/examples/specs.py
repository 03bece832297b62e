"""Describes example workflows. layout.js reads the fields of `Example` and `NodeSpec` by name."""

from dataclasses import dataclass, field
from typing import Any

Link = list[Any]  # the source's `NodeSpec.name` and its output index


@dataclass(frozen=True)
class NodeSpec:
    name: str  # identifies the node within its example
    type: str
    inputs: dict[str, Any]  # widget values and links
    title: str = ""
    models: list[dict[str, str]] = field(default_factory=list)  # the files that the editor offers to download


@dataclass(frozen=True)
class Example:
    name: str  # the filename without its extension
    note: str  # Markdown
    columns: list[list[NodeSpec]]
    caption: str  # for the thumbnail

    @property
    def is_demo(self) -> bool:
        return any(node.type == "SafeguardDemoModel" for column in self.columns for node in column)


def build_node(name: str, node_type: str, /, title: str = "", **inputs: Any) -> NodeSpec:
    return NodeSpec(name, node_type, inputs, title)


def build_negative_prompt(clip: Link) -> NodeSpec:
    return build_node("negative", "CLIPTextEncode", "Negative prompt", clip=clip, text="")


def build_prompts(clip: Link, text: str) -> list[NodeSpec]:
    """Return a positive prompt with `text`, and an empty negative prompt."""
    return [build_node("positive", "CLIPTextEncode", "Prompt", clip=clip, text=text), build_negative_prompt(clip)]


def build_sampler(model: Link, node_type: str = "KSampler", **inputs: Any) -> NodeSpec:
    """Return a sampler that is linked by default to the nodes named `positive`, `negative` and `latent`."""
    links = {"model": model, "positive": ["positive", 0], "negative": ["negative", 0], "latent_image": ["latent", 0]}
    return NodeSpec("sampler", node_type, {**links, "scheduler": "simple", **inputs})
