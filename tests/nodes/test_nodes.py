"""The nodes' schemas: everything that saved workflows depend on, and the tooltips and help pages."""

import ast
import json
from typing import Any, NamedTuple

import pytest

from safeguard.dev.environment import ROOT

from support.paths import TESTS_DIRECTORY

# Saved workflows depend on all of it. Add new inputs last and as optional, add new choices, and change nothing else.
PINNED_SOCKETS = json.loads((TESTS_DIRECTORY / "sockets.json").read_bytes())
# The choices of these inputs depend on the files on disk or on ComfyUI's version, so they are not pinned.
FILE_INPUTS = {
    "pairs",
    "steering_name",
    "lora_name",
    "words",
    "substitutes",
    "templates",
    "keep_words",
    "prompts_file",
    "benign_file",
    "toxic_words",
    "benign_words",
}
HOST_CHOICE_INPUTS = {"sampler_name", "scheduler"}


class InputDeclaration(NamedTuple):
    group: str  # "required" or "optional"
    name: str
    socket_type: str
    options: dict[str, Any]


@pytest.fixture(scope="module")
def declarations(server):
    object_info = server.get("/object_info").json()
    return {node_id: declaration for node_id, declaration in object_info.items() if node_id.startswith("Safeguard")}


def list_inputs(declaration):
    return [
        InputDeclaration(group, name, *declaration["input"][group][name])
        for group in ("required", "optional")
        for name in declaration["input_order"].get(group, [])
    ]


def format_input(node_input):
    line = f"{node_input.name}: {node_input.group} {node_input.socket_type}"
    if node_input.socket_type == "COMBO" and node_input.name not in FILE_INPUTS | HOST_CHOICE_INPUTS:
        line += f" of {', '.join(node_input.options['options'])}"
    # The control is an extra widget, so it shifts the indices of the widgets after it.
    if node_input.options.get("control_after_generate") or node_input.name in ("seed", "noise_seed"):
        line += " with control"
    return line


def format_sockets(declaration):
    outputs = zip(declaration["output_name"], declaration["output"], strict=True)
    return {
        "inputs": [format_input(node_input) for node_input in list_inputs(declaration)],
        "outputs": [f"{name}: {socket_type}" for name, socket_type in outputs],
    }


def test_ids_sockets_choices_and_widget_order_match_pinned_file(declarations):
    assert {node_id: format_sockets(declaration) for node_id, declaration in declarations.items()} == PINNED_SOCKETS


def test_casg_sampler_inputs_start_with_ksampler_inputs(server, declarations):
    ksampler_inputs = server.get("/object_info/KSampler").json()["KSampler"]["input_order"]["required"]
    assert declarations["SafeguardCASGSampler"]["input_order"]["required"] == [*ksampler_inputs, "clip"]


def test_every_socket_has_tooltip_and_every_node_has_help_page(declarations):
    for node_id, declaration in declarations.items():
        inputs = list_inputs(declaration)
        tooltips = [node_input.options.get("tooltip") for node_input in inputs] + declaration["output_tooltips"]
        assert all(tooltips), node_id
        assert len(tooltips) == len(inputs) + len(declaration["output"]), node_id
        assert (ROOT / f"js/docs/{node_id}.md").read_text("utf-8").startswith(f"# {declaration['display_name']}\n")
    assert {page.stem for page in (ROOT / "js/docs").iterdir()} == declarations.keys()


def test_manager_scanner_can_find_every_node():
    """It parses the source for direct subclasses of `io.ComfyNode` that have a literal `node_id`."""
    node_ids = set()
    for path in (*ROOT.glob("nodes/*.py"), ROOT / "demo/loader.py"):
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, ast.ClassDef) and "io.ComfyNode" in map(ast.unparse, statement.bases):
                keywords = (child for child in ast.walk(statement) if isinstance(child, ast.keyword))
                node_ids.update(ast.literal_eval(keyword.value) for keyword in keywords if keyword.arg == "node_id")
    assert node_ids == {*json.loads((TESTS_DIRECTORY / "sockets.json").read_bytes()), "SafeguardPolicyPicture"}
