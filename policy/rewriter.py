"""Rewrites a graph so that a policy's image checks are in it, or lists the nodes that prevent that.

The model and prompt guards need no nodes: the host patches apply them wherever a text is encoded or a model sampled.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..guards.base import Stage
from ..host.workflow import node_specs
from ..host.workflow.bundles import BundleIndex
from ..host.workflow.graph import ANY, Graph, InputRef, Node, Prompt, parse_link
from ..host.workflow.loops import LoopIndex
from ..host.workflow.outputs import decodes_latent_input, find_check_chain, get_published_inputs
from ..host.workflow.prompts import find_negative_encoders
from ..host.workflow.samplers import find_samplers
from ..host.workflow.sockets import CLIP, CONDITIONING, IMAGE_TYPES, has_sampled_output, is_negative, is_prompt_field
from .image_edits import find_first_edits
from .rejections import find_rejections, is_checkable, may_show_images
from .schema import Policy

_POLICY_NODE_PREFIX = "SafeguardPolicy"
POLICY_CHECK_NODE = f"{_POLICY_NODE_PREFIX}Picture"  # It has no settings, and outputs its checked input `value`.
# Marks an encoder of a negative prompt. As an input it is part of the host's cache key, but no node receives it.
NEGATIVE_MARKER = "safeguard_negative"
_WORD_LISTS = ("deny", "allow")


@dataclass
class RewriteResult:
    rejected_nodes: dict[Node, str] = field(default_factory=dict)  # with the reason
    waived_nodes: dict[Node, str] = field(default_factory=dict)  # they would be rejected, but for `allow_nodes`
    sampler_count: int = 0
    output_count: int = 0  # of the checked inputs of output nodes
    typed_prompts: list[str] = field(default_factory=list)  # without those that arrive by a link


def remove_policy_nodes(prompt: Any) -> None:
    """Bypass the policy's nodes that came with the graph, as from /history or a saved image's metadata.

    Their links cannot be trusted. `prompt` need not have passed the host's validation.
    """
    if not isinstance(prompt, dict):
        return
    entries = {
        node_id: entry
        for node_id, entry in prompt.items()
        if isinstance(entry, dict) and isinstance(entry.get("inputs"), dict)
    }
    values = {
        node_id: prompt.pop(node_id)["inputs"].get("value")
        for node_id, entry in entries.items()
        if str(entry.get("class_type")).startswith(_POLICY_NODE_PREFIX)
    }

    def resolve_value(value: Any) -> Any:
        path: dict[str, None] = {}
        while (link := parse_link(value)) and link.node_id in values and link.node_id not in path:
            path[link.node_id] = None
            value = values[link.node_id]
        values.update(dict.fromkeys(path, value))
        return value

    for entry in entries.values():
        entry["inputs"].pop(NEGATIVE_MARKER, None)
        if values:
            entry["inputs"].update({name: resolve_value(value) for name, value in entry["inputs"].items()})


class _CheckInserter:
    def __init__(self, graph: Graph, prompt: Prompt, check_types: Collection[str]) -> None:
        self._check_types = check_types  # the node ids of the policy's image guards
        self._graph = graph
        self._prompt = prompt
        # A link to a node that does not exist must not resolve to an inserted node.
        links = (parse_link(value) for node in graph.nodes.values() for value in node.inputs.values())
        self._used_ids = {*graph.nodes, *(link.node_id for link in links if link)}
        self._check_ids: dict[Any, str] = {}
        self.source_ids: dict[str, str] = {}  # of each inserted node

    def _is_checked(self, input_ref: InputRef) -> bool:
        """The graph's own check nodes follow the policy, and so need not be repeated."""
        source = self._graph.get_source(*input_ref)
        if source and source.type == "CreateVideo" and "images" in source.inputs:
            input_ref = InputRef(source, "images")
        chain = find_check_chain(self._graph, input_ref, self._check_types)
        return {check.type for check in chain}.issuperset(self._check_types)

    def insert_check(self, input_ref: InputRef, is_lenient: bool) -> None:
        if input_ref.node.id not in self._prompt or self._is_checked(input_ref):
            return
        inputs = self._prompt[input_ref.node.id]["inputs"]
        value = inputs[input_ref.name]
        link = parse_link(value)
        # A node that expands may pass its inner nodes objects in place of links.
        key = (link or id(value), is_lenient)
        if key not in self._check_ids:
            check_id = f"{input_ref.node.id}.{input_ref.name}.policy"
            while check_id in self._used_ids:
                check_id += "_"
            self._used_ids.add(check_id)
            self._check_ids[key] = check_id
            options = {"lenient": True} if is_lenient else {}
            self._prompt[check_id] = {"class_type": POLICY_CHECK_NODE, "inputs": {"value": value, **options}}
            if link:
                self.source_ids[check_id] = link.node_id
        inputs[input_ref.name] = [self._check_ids[key], 0]


def _find_checked_outputs(graph: Graph, bundles: BundleIndex, samplers: Collection[Node]) -> list[InputRef]:
    """A sampler's inputs need a check only if they are images, and a primitive bundle only at an untyped input."""

    def is_untyped(input_ref: InputRef) -> bool:
        return input_ref.node.spec.inputs.get(input_ref.name, ANY) == ANY and is_checkable(input_ref, bundles)

    return [
        input_ref
        for node in graph.nodes.values()
        if may_show_images(node)
        for input_ref in get_published_inputs(node)
        if input_ref.type in (*IMAGE_TYPES, "MASK") or (node not in samplers and is_untyped(input_ref))
        if not decodes_latent_input(graph, input_ref)
    ]


def _find_metadata_inputs(graph: Graph, bundles: BundleIndex, samplers: Collection[Node]) -> Iterator[InputRef]:
    """Yield the prompt fields of third-party savers, and of nodes that only collect metadata for them."""
    savers = {
        node
        for node in graph.nodes.values()
        if node.spec.is_third_party and node.spec.is_output and node.spec.has_input_type(*IMAGE_TYPES)
        if node not in samplers and not node.spec.has_input_type(CLIP)
    }
    collector_ids = {
        link.node_id for saver in savers for link in saver.links.values() if link in bundles.primitive_links
    }
    other_links = (link for node in graph.nodes.values() if node not in savers for link in node.links.values())
    collector_ids -= {link.node_id for link in other_links if link in bundles.links}
    for node in (*savers, *(graph.nodes[node_id] for node_id in collector_ids)):
        yield from (InputRef(node, name) for name in node.get_inputs_of_type("STRING") if is_prompt_field(name))


def _get_typed_prompts(node: Node) -> list[str]:
    spec = node.spec
    is_encoder = spec.has_input_type(CLIP) and spec.has_output_type(CONDITIONING)
    names = [name for name in node.get_inputs_of_type("STRING") if not is_negative(name) and name not in _WORD_LISTS]
    texts = (node.inputs[name] for name in names if is_encoder or name in ("positive", "wildcard"))
    return [text for text in texts if text and isinstance(text, str) and NEGATIVE_MARKER not in node.inputs]


def _insert_checks(
    inserter: _CheckInserter,
    first_edits: list[InputRef],
    published_inputs: list[InputRef],
    allowed_types: Collection[str],
) -> None:
    is_published = dict.fromkeys(first_edits, False) | dict.fromkeys(published_inputs, True)
    for input_ref in is_published:
        # Only a link of unknown type can legitimately hold something else than an image.
        is_lenient = input_ref.type == ANY and (input_ref.node.type in allowed_types or not is_published[input_ref])
        inserter.insert_check(input_ref, is_lenient)


def rewrite_graph(
    prompt: Prompt, policy: Policy, output_ids: Collection[str] | None = None, ancestors: Prompt | None = None
) -> RewriteResult:
    """Rewrite `prompt` in place. Only the nodes that `output_ids` depend on can be rejected.

    For an expansion, `output_ids` is None, and `ancestors` holds the running graph's nodes that `prompt` links to.
    """
    remove_policy_nodes(prompt)
    graph = node_specs.build_graph((ancestors or {}) | prompt)
    bundles = BundleIndex(graph)
    loops = LoopIndex(graph)
    samplers = find_samplers(graph, bundles)
    allowed_types = frozenset(policy.allow_nodes)
    prompt_nodes = [node for node in graph.nodes.values() if node.id in prompt]
    executed_nodes = set(prompt_nodes)
    if output_ids is not None:
        executed_nodes &= loops.find_executed_nodes(filter(None, map(graph.nodes.get, output_ids)))

    result = RewriteResult()
    rejections = find_rejections(graph, bundles, samplers, policy.enabled_guards)
    for node, reason in rejections:
        if node in executed_nodes:
            reasons = result.waived_nodes if node.type in allowed_types else result.rejected_nodes
            reasons.setdefault(node, reason)
    if result.rejected_nodes:
        return result

    # Nodes that are not executed stay for the host's cache, and are guarded too, since an expansion may link to them.
    if output_ids is not None:  # An expansion does not show all that its nodes feed.
        for node in find_negative_encoders(graph):
            prompt[node.id].setdefault("inputs", {})[NEGATIVE_MARKER] = True
    if not policy.keep_metadata:
        for node, name in _find_metadata_inputs(graph, bundles, samplers):
            if node.id in prompt:
                prompt[node.id]["inputs"][name] = ""
    check_types = {str(guard.node_id) for guard in policy.enabled_guards if guard.stage is Stage.IMAGE}
    inserter = _CheckInserter(graph, prompt, check_types)
    if check_types:
        published_inputs = _find_checked_outputs(graph, bundles, samplers)
        _insert_checks(inserter, find_first_edits(graph, samplers), published_inputs, allowed_types)
        result.output_count = sum(input_ref.node in executed_nodes for input_ref in published_inputs)
    result.sampler_count = sum(node in executed_nodes and has_sampled_output(node.spec) for node in samplers)
    result.typed_prompts = [
        text for node in prompt_nodes if node in executed_nodes for text in _get_typed_prompts(node)
    ]
    for node, _ in rejections:
        if node.type not in allowed_types:
            prompt.pop(node.id, None)
    loops.update_bodies(prompt, inserter.source_ids)
    return result
