"""An imitation of ComfyUI's core loops, for hosts that predate them. On a newer host it adds nothing.

It has their class names, sockets and `_loop_body` / `_loop_end` keys, and expands into the same node types. The
older executor cannot drop pending nodes, so the original body gets execution blockers instead.
"""

# ruff: noqa: RUF012

import execution
import nodes
from comfy_execution.graph_utils import ExecutionBlocker, GraphBuilder, is_link

RESULT_SLOT = 5


def find_descendants(prompt, node_id, stop_id=None):
    """Return the ids that depend on `node_id`, without following the links out of `stop_id`."""
    descendants = [node_id]
    for source_id in descendants:
        for consumer_id, entry in prompt.items():
            source_ids = [value[0] for value in entry["inputs"].values() if is_link(value)]
            if source_id != stop_id and source_id in source_ids and consumer_id not in descendants:
                descendants.append(consumer_id)
    return descendants[1:]


def annotate_loops(prompt):
    """Pair each Start Loop, innermost first, with the nearest End Loop that is still free."""
    start_ids = [node_id for node_id, entry in prompt.items() if entry["class_type"] == "StartLoop"]
    end_ids = {node_id for node_id, entry in prompt.items() if entry["class_type"] == "EndLoop"}
    for start_id in sorted(start_ids, key=lambda node_id: len(find_descendants(prompt, node_id))):
        reachable_ends = end_ids.intersection(find_descendants(prompt, start_id))
        end_id = max(reachable_ends, key=lambda node_id: len(find_descendants(prompt, node_id)))
        end_ids.remove(end_id)
        body_ids = [node_id for node_id in find_descendants(prompt, start_id, end_id) if node_id != end_id]
        prompt[start_id].update(_loop_body=body_ids, _loop_end=end_id)


def copy_body(builder, dynprompt, start_id, index, iteration):
    """Add one copy of the body, and return a function that maps an input value into that copy."""
    body_ids = dynprompt.get_node(start_id)["_loop_body"]
    new_ids = {node_id: f"{builder.prefix}{index}_{node_id}" for node_id in body_ids} | {start_id: iteration.id}

    def map_value(value):
        return [new_ids.get(value[0], value[0]), value[1]] if is_link(value) else value

    copies = {}
    for node_id in body_ids:
        original = dynprompt.get_node(node_id)
        copies[new_ids[node_id]] = copy = {
            "class_type": original["class_type"],
            "inputs": {name: map_value(value) for name, value in original["inputs"].items()},
            "override_display_id": node_id,
        }
        if "_loop_end" in original:
            copy["_loop_body"] = [new_ids[body_id] for body_id in original["_loop_body"]]
            copy["_loop_end"] = new_ids[original["_loop_end"]]
    return copies, map_value


class LoopNode:
    FUNCTION = "run"
    INPUT_IS_LIST = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"optional": cls.SOCKETS, "hidden": {"dynprompt": "DYNPROMPT", "node_id": "UNIQUE_ID"}}


class StartLoop(LoopNode):
    SOCKETS = {"mode.num_iterations": ("INT",), "mode.list": ("*",), "initial_iteration_value": ("*",)}
    RETURN_TYPES = ("INT", "BOOLEAN", "BOOLEAN", "*", "*", "*")

    @classmethod
    def IS_CHANGED(cls, **_):
        return float("nan")

    def run(self, dynprompt, node_id, **inputs):
        (dynprompt,) = dynprompt
        (start_id,) = node_id
        start = dynprompt.get_node(start_id)
        end_inputs = dynprompt.get_node(start["_loop_end"])["inputs"]
        items = inputs.get("mode.list") or [None] * inputs["mode.num_iterations"][0]
        builder = GraphBuilder()
        expansion = {}
        results = []
        carried = start["inputs"].get("initial_iteration_value")
        progress = None
        for index, item in enumerate(items):
            iteration = builder.node("LoopIteration", index=index, list_item=item, current_iteration_value=carried)
            iteration.set_override_display_id(start_id)
            copies, map_value = copy_body(builder, dynprompt, start_id, index, iteration)
            expansion |= copies
            links = {name: map_value(value) for name, value in end_inputs.items() if is_link(value)}
            carried = links.get("next_iteration_value", carried)
            results.append(links.get("output_value"))
            dependencies = {f"dependency{offset}": link for offset, link in enumerate(links.values())}
            progress = builder.node("LoopProgress", previous_progress=progress, **dependencies).out(0)
        returned = results if end_inputs["accumulate"] else results[-1:]
        outputs = {f"output{index}": link for index, link in enumerate(returned)}
        result = builder.node("LoopResult", progress=progress, **outputs)
        dynprompt.ephemeral_prompt[start["_loop_end"]] = {
            "class_type": "EndLoop",
            "inputs": {"result": [start_id, RESULT_SLOT]},
        }
        return {
            "result": (*[ExecutionBlocker(None)] * RESULT_SLOT, result.out(0)),
            "expand": expansion | builder.finalize(),
        }


class LoopIteration(LoopNode):
    SOCKETS = {"index": ("INT",), "list_item": ("*",), "current_iteration_value": ("*",)}
    RETURN_TYPES = ("INT", "BOOLEAN", "BOOLEAN", "*", "*")
    OUTPUT_IS_LIST = (False, False, False, False, True)

    def run(self, index, list_item, current_iteration_value, **_):
        return index[0], index[0] == 0, False, list_item[0], current_iteration_value


class LoopProgress(LoopNode):
    SOCKETS = {}
    RETURN_TYPES = ("INT",)
    OUTPUT_NODE = True

    def run(self, **_):
        return (0,)


class LoopResult(LoopNode):
    SOCKETS = {}
    RETURN_TYPES = ("*",)
    OUTPUT_NODE = True

    def run(self, **inputs):
        return ([value for name, values in inputs.items() if name.startswith("output") for value in values],)


class EndLoop(LoopNode):
    SOCKETS = {"output_value": ("*",), "next_iteration_value": ("*",), "result": ("*", {"lazy": True})}
    RETURN_TYPES = ("*",)
    OUTPUT_IS_LIST = (True,)

    def check_lazy_status(self, **_):
        return ["result"]

    def run(self, result, **_):
        return (result[0],)


def wrap_validation(validate):
    async def validate_prompt(*args, **kwargs):
        validation = await validate(*args, **kwargs)
        if validation[0]:
            annotate_loops(args[1])
        return validation

    return validate_prompt


if "StartLoop" not in nodes.NODE_CLASS_MAPPINGS:
    for node_class in StartLoop, LoopIteration, LoopProgress, LoopResult, EndLoop:
        nodes.NODE_CLASS_MAPPINGS[node_class.__name__] = node_class
    execution.validate_prompt = wrap_validation(execution.validate_prompt)
