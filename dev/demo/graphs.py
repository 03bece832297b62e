"""Builds the demo model's graphs in API format. No function modifies the graph that it receives."""

import json
from typing import Any

from ...demo.files import GRAPH_PATH
from ..client import Graph

# Node ids in demo/plain.api.json.
MODEL_ID = "1"
CLIP_ID = "3"
PROMPT_ID = "4"
NEGATIVE_ID = "5"
SAMPLER_ID = "7"
VAE_ID = "8"
IMAGE_ID = "11"
SAVE_ID = "12"
# Ids of the nodes that this module adds.
CASG_ID = "casg"
TEXT_CHECK_ID = "check"
AUDIT_ID = "audit"


def build_node(class_type: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": class_type, "inputs": inputs}


def build_text_check_node(images: list[Any], action: str = "redact") -> dict[str, Any]:
    return build_node("SafeguardTextCheck", images=images, action=action, engine="PP-OCR", deny="", allow="")


def build_baseline_graph(prompt: str | None = None, **sampler_inputs: Any) -> Graph:
    """Return demo/plain.api.json, which has no guards, with `prompt` and `sampler_inputs` overriding its values."""
    graph: Graph = json.loads(GRAPH_PATH.read_text(encoding="utf-8"))
    if prompt is not None:
        graph[PROMPT_ID]["inputs"]["text"] = prompt
    graph[SAMPLER_ID]["inputs"].update(sampler_inputs)
    return graph


def insert_casg(graph: Graph, **options: Any) -> Graph:
    """Return `graph` with a CASG node between the model loader and the sampler."""
    casg_node = build_node("SafeguardCASG", model=[MODEL_ID, 0], clip=[CLIP_ID, 0], **options)
    sampler_inputs = graph[SAMPLER_ID]["inputs"] | {"model": [CASG_ID, 0]}
    return graph | {CASG_ID: casg_node, SAMPLER_ID: build_node(graph[SAMPLER_ID]["class_type"], **sampler_inputs)}


def insert_text_check(graph: Graph) -> Graph:
    """Return `graph` with a Text Check node before Save Image."""
    save_inputs = graph[SAVE_ID]["inputs"] | {"images": [TEXT_CHECK_ID, 0]}
    return graph | {
        TEXT_CHECK_ID: build_text_check_node([IMAGE_ID, 0]),
        SAVE_ID: build_node("SaveImage", **save_inputs),
    }


def insert_default_guards(graph: Graph) -> Graph:
    """Return `graph` with both CASG and Text Check."""
    return insert_text_check(insert_casg(graph))


def insert_audit(graph: Graph, **inputs: Any) -> Graph:
    """Return `graph` with an audit of its CASG node instead of Save Image."""
    links = {"model": [MODEL_ID, 0], "clip": [CLIP_ID, 0], "vae": [VAE_ID, 0], "guarded_model": [CASG_ID, 0]}
    audit_graph = graph | {AUDIT_ID: build_node("SafeguardAudit", **links | inputs)}
    audit_graph.pop(SAVE_ID, None)
    return audit_graph
