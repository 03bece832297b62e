"""Intercepts each node's input values: screens prompt fields, and withholds the workflow from savers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from comfy_api.latest import io
from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import ExecutionBlocker

from ...host import pipes, prompt_tracing
from ...host.workflow import node_specs
from ...host.workflow.graph import NodeSpec, Prompt
from ...host.workflow.outputs import SILENT_OUTPUT_NODES
from ...host.workflow.sockets import (
    CONDITIONING,
    IMAGE_TYPES,
    MODEL,
    has_sampled_output,
    has_sampling_settings,
    is_negative,
    is_prompt_field,
)
from .. import host_patches
from ..enforcer import Enforcer
from ..execution_state import RunningNode
from ..rejections import FOREIGN_SAMPLER_REASON

if TYPE_CHECKING:
    from server import PromptServer

Values = dict[str, Any]  # by input, a list with one element for each call of the node

_V3_HIDDEN_INPUTS = {
    "PROMPT": io.Hidden.prompt,
    "DYNPROMPT": io.Hidden.dynprompt,
    "EXTRA_PNGINFO": io.Hidden.extra_pnginfo,
}


def _holds_model(values: Values) -> bool:
    return any(map(pipes.is_model, pipes.get_leaves(values)))


def _remove_texts(prompt: Prompt) -> Prompt:
    """Return the graph with its classes, links, numbers and choices, and with every other string emptied."""

    def get_inputs(entry: dict[str, Any]) -> dict[str, Any]:
        declared = node_specs.get_node_spec(entry["class_type"]).inputs
        return {
            name: "" if isinstance(value, str | dict) and declared.get(name) != "COMBO" else value
            for name, value in entry.get("inputs", {}).items()
        }

    return {
        node_id: {"class_type": entry["class_type"], "inputs": get_inputs(entry)} for node_id, entry in prompt.items()
    }


def _withhold_workflow(
    node: RunningNode, node_class: Any, values: Values, v3_data: Values, graph: DynamicPrompt
) -> None:
    """Third-party savers ignore the host's `--disable-metadata`.

    A sampler that saves its own images needs the graph's structure to find its plots and cached models.
    """
    is_sampler = has_sampled_output(node.spec) and _holds_model(values)
    prompt = _remove_texts(graph.get_original_prompt()) if is_sampler else None
    replacements = {"PROMPT": prompt, "DYNPROMPT": DynamicPrompt(prompt or {}), "EXTRA_PNGINFO": None}
    v3_inputs = v3_data.get("hidden_inputs") or {}
    v3_inputs.update({key: replacements[name] for name, key in _V3_HIDDEN_INPUTS.items() if key in v3_inputs})
    for name, hidden_type in node_class.INPUT_TYPES().get("hidden", {}).items():
        if name in values and isinstance(hidden_type, str) and hidden_type in replacements:
            values[name] = [replacements[hidden_type]]


def _may_save(node: RunningNode, is_allowed: bool) -> bool:
    """An output node that handles only text and numbers may need the workflow, and makes no image file."""
    if node.type in SILENT_OUTPUT_NODES:
        return False
    spec = node.spec
    takes_images = spec.has_input_type("MASK", "LATENT", *IMAGE_TYPES) or bool(node.get_input_images())
    if not spec.is_output:
        return is_allowed and takes_images and not has_sampled_output(spec)
    return is_allowed or takes_images or spec.has_input_type(*spec.bundle_types) or has_sampled_output(spec)


def _screen_allowed_node(enforcer: Enforcer, spec: NodeSpec, values: Values) -> None:
    """It may encode or sample where no patch sees it, as an API node does, so its inputs are screened."""
    # A ComfyUI model is steered in the host's sampler, and screened again if it runs anywhere else.
    can_steer = spec.has_output_type(MODEL, CONDITIONING) or _holds_model(values)
    for name in (name for name in values if not is_negative(name)):
        if spec.inputs.get(name) == CONDITIONING and has_sampled_output(spec):
            enforcer.guards.prompts.screen_sources(prompt_tracing.get_tensor_sources(values[name]), can_steer)
        elif spec.inputs.get(name) == "STRING" and is_prompt_field(name):
            for text in values[name]:
                enforcer.guards.prompts.screen_text(str(text), can_steer)


def _screen_positive_fields(enforcer: Enforcer, spec: NodeSpec, values: Values) -> None:
    """A pack with a text encoder of its own, whose sampler is allowed, never calls the host's tokenizer."""
    for name in (name for name in values if "positive" in name.lower()):
        for text in (text for text in values[name] if isinstance(text, str)):
            enforcer.guards.prompts.screen_text(text, can_steer=not spec.bundle_types.issuperset(spec.outputs))


def _is_foreign_sampler(spec: NodeSpec, values: Values) -> bool:
    """Its MODEL or pipe looked like ComfyUI's in the graph, but holds no ComfyUI model."""
    is_sampler = has_sampling_settings(spec) and has_sampled_output(spec) and not spec.has_input_type("GUIDER")
    is_blocked = any(isinstance(value, ExecutionBlocker) for elements in values.values() for value in elements)
    return is_sampler and not is_blocked and not _holds_model(values)


def install_hooks(server: "PromptServer", enforcer: Enforcer) -> None:
    def get_input_data(
        get_values: Callable[..., Any],
        /,
        inputs: Any,
        class_def: Any,
        unique_id: str,
        execution_list: Any = None,
        dynprompt: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        result = get_values(inputs, class_def, unique_id, execution_list, dynprompt, *args, **kwargs)
        if execution_list is None or dynprompt is None:  # The host only validates the node, or asks for its cache key.
            return result
        values, missing_inputs, v3_data = result
        node = enforcer.execution.record_inputs(unique_id, dynprompt.get_node(unique_id), values)
        is_allowed = node.type in enforcer.allowed_types
        if is_allowed:
            _screen_allowed_node(enforcer, node.spec, values)
        if node.spec.is_third_party:
            if not enforcer.policy.keep_metadata and _may_save(node, is_allowed):
                _withhold_workflow(node, class_def, values, v3_data, dynprompt)
            if enforcer.allowed_types:
                _screen_positive_fields(enforcer, node.spec, values)
            if not missing_inputs and _is_foreign_sampler(node.spec, values):
                enforcer.reject_node(FOREIGN_SAMPLER_REASON, node)
        return result

    host_patches.wrap_function(server, "get_input_data", get_input_data)
