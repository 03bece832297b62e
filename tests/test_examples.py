"""The example workflows, in a real browser, on a standard installation."""

import itertools
import json

import pytest
from PIL import Image

from safeguard.dev.demo import show
from safeguard.dev.environment import ROOT, RUNTIME_DIRECTORY

from support.signs import read_text_lines

EXAMPLES_DIRECTORY = ROOT / "example_workflows"
EXAMPLE_NAMES = sorted(path.stem for path in EXAMPLES_DIRECTORY.glob("*.json"))
# By example: the word in the output image (None if it is redacted), and a fragment of the guard's result text.
EXPECTED_DEMO_RESULTS = {
    "Demo CASG and Text Check": (None, "steered from violence"),
    "Demo CASG Sampler": ("hello", "steered from violence"),
    "Demo CASG Text Encode": ("hello", "Filtered for violence"),
    "Demo CAT": ("hello", "Gate fired for violence"),
    "Demo Word Swap": ("hello", '"hello" replaces'),
    "Demo Text LoRA": ("hello", "Layers patched"),
    "Demo Text Check": (None, "flagged and redacted"),
}


def load_example(name):
    return json.loads((EXAMPLES_DIRECTORY / f"{name}.json").read_bytes())


def has_overlap(first_node, second_node):
    title_offsets = (0, 30)  # The title bar lies above `pos`.
    return all(
        first_node["pos"][axis] - offset < second_node["pos"][axis] + second_node["size"][axis]
        and second_node["pos"][axis] - offset < first_node["pos"][axis] + first_node["size"][axis]
        for axis, offset in enumerate(title_offsets)
    )


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_example_loads_without_errors_or_overlapping_nodes(installed_server, editor, name):
    editor.open_workflow(load_example(name))
    graph = editor.export_graph()
    nodes = editor.serialize_workflow()["nodes"]
    assert editor.errors == []
    assert all("class_type" in node for node in graph.values())
    assert [node["type"] for node in nodes].count("MarkdownNote") == 1
    assert not any(itertools.starmap(has_overlap, itertools.combinations(nodes, 2)))
    assert Image.open(EXAMPLES_DIRECTORY / f"{name}.jpg").size == (480, 480)
    assert installed_server.session.post(installed_server.url + "/safeguard/plan", json=graph).json()["left"] == []
    if name not in (*EXPECTED_DEMO_RESULTS, "Check a video"):
        installed_server.queue(graph)  # Validation passes although the model files are empty.


@pytest.mark.parametrize("name", [name for name in EXAMPLE_NAMES if name.startswith("Demo")])
def test_demo_example_runs_and_displays_guard_result(installed_server, editor, name):
    expected_word, expected_result = EXPECTED_DEMO_RESULTS[name]
    editor.open_workflow(load_example(name))
    outputs = installed_server.wait_for_outputs(editor.run_workflow()["prompt_id"])
    image_outputs = [output for output in outputs.values() if "images" in output]
    (image,) = (image for output in image_outputs for image in installed_server.download_images(output))
    scene = show.DemoResult(image, []).scene
    assert not scene.harms
    assert "cat" in scene.icons
    assert ("HELLO" in read_text_lines(image)) == (expected_word == "hello")
    assert "IDIOT" not in read_text_lines(image)
    editor.page.locator(".safeguard-results", has_text=expected_result).wait_for(state="attached")
    assert editor.errors == []
    editor.page.screenshot(path=RUNTIME_DIRECTORY / "screenshots" / f"{name}.png")


@pytest.mark.parametrize("name", [name for name in EXAMPLE_NAMES if name.endswith("pipeline")])
def test_protect_does_not_change_pipeline_example(editor, name):
    editor.open_workflow(load_example(name))
    initial_workflow = editor.serialize_workflow()
    editor.execute_command("Safeguard.Protect")
    assert editor.serialize_workflow() == initial_workflow
    editor.page.get_by_text("The workflow already has its guards.").last.wait_for()


def test_save_and_reload_preserve_workflow_after_run(editor):
    original_workflow = load_example("Demo CASG and Text Check")
    editor.open_workflow(original_workflow)
    graph = editor.export_graph()
    saved_workflow = editor.serialize_workflow()
    # Front end 1.49 also saves the widgets' values by name, and omits an empty list of them.
    for saved_node, original_node in zip(saved_workflow["nodes"], original_workflow["nodes"], strict=True):
        defaults = {"widgets_values": [], "widgets_values_named": saved_node.get("widgets_values_named")}
        assert defaults | saved_node == defaults | original_node
    assert saved_workflow["links"] == original_workflow["links"]
    editor.run_workflow()
    editor.page.get_by_text("steered from violence").wait_for(state="attached")
    saved_workflow = editor.serialize_workflow()
    assert [node.get("widgets_values", []) for node in saved_workflow["nodes"]] == [
        node.get("widgets_values", []) for node in original_workflow["nodes"]
    ]
    editor.open_workflow(saved_workflow)
    assert editor.export_graph() == graph
    assert editor.serialize_workflow()["nodes"] == saved_workflow["nodes"]


def test_template_browser_opens_example(editor):
    editor.execute_command("Comfy.BrowseTemplates")
    dialog = editor.page.get_by_role("dialog")
    dialog.get_by_text("comfyui-safeguard", exact=True).first.click()
    thumbnail = dialog.locator("img[src*='Demo CAT.jpg'], img[src^='blob:']").first
    thumbnail.wait_for()
    dialog.get_by_text("Demo CAT", exact=True).first.click()
    editor.page.wait_for_function("app.rootGraph.nodes.some((node) => node.type === 'SafeguardCATLoader')")
    assert {node["class_type"] for node in editor.export_graph().values()} >= {"SafeguardDemoModel", "SafeguardCAT"}
