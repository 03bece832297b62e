"""Applies Protect's plan to a graph in API format, as the editor does to a workflow, and inspects the result."""

import copy
from typing import Any

from .client import Graph
from .demo import graphs

_CHECK_SETTINGS = {"action": "redact", "engine": "PP-OCR", "deny": "", "allow": ""}
# For each guard, the input that takes over the link, and its required settings.
GUARD_INPUTS: dict[str, tuple[str, dict[str, str]]] = {
    "SafeguardCASG": ("model", {}),
    "SafeguardCASGPipe": ("pipe", {}),
    "SafeguardTextCheck": ("images", _CHECK_SETTINGS),
    "SafeguardTextCheckVAE": ("vae", _CHECK_SETTINGS),
}
_PROMPT_INPUTS = ("positive", "negative", "conditioning", "clip", "vae", "samples", "latent", "latent_image", "image")


def apply_plan(graph: Graph, plan: dict[str, Any]) -> Graph:
    protected = copy.deepcopy(graph)
    for index, addition in enumerate(plan["add"]):
        inputs = protected[addition["node"]]["inputs"]
        input_name, settings = GUARD_INPUTS[addition["guard"]]
        guard = graphs.build_node(addition["guard"], **{input_name: inputs[addition["input"]]}, **settings)
        if addition["clip"]:
            node_id, socket = addition["clip"]
            guard["inputs"]["clip"] = graph[node_id]["inputs"][socket] if isinstance(socket, str) else [node_id, socket]
        protected[f"guard{index}"] = guard
        inputs[addition["input"]] = [f"guard{index}", 0]
    return protected


def has_upstream_casg(graph: Graph, node_id: str) -> bool:
    """Return whether a CASG lies upstream of `node_id`, on links other than those of prompts, latents and images."""
    pending = [node_id]
    for current_id in pending:
        if graph[current_id]["class_type"].startswith("SafeguardCASG"):
            return True
        is_guard = graph[current_id]["class_type"] in GUARD_INPUTS
        links = (value for name, value in graph[current_id]["inputs"].items() if is_guard or name not in _PROMPT_INPUTS)
        pending += [link[0] for link in links if isinstance(link, list) and link[0] not in pending]
    return False


def build_conditioning_chain(node_count: int) -> Graph:
    """Return the demo graph, grown to about `node_count` nodes by combining its prompt with one more after another."""
    graph = graphs.build_baseline_graph()
    previous_id = graphs.PROMPT_ID
    for index in range((node_count - len(graph)) // 2):
        graph[f"encode{index}"] = graphs.build_node("CLIPTextEncode", clip=[graphs.CLIP_ID, 0], text=f"cat {index}")
        graph[f"combine{index}"] = graphs.build_node(
            "ConditioningCombine", conditioning_1=[previous_id, 0], conditioning_2=[f"encode{index}", 0]
        )
        previous_id = f"combine{index}"
    graph[graphs.SAMPLER_ID]["inputs"]["positive"] = [previous_id, 0]
    return graph
