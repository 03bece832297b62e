"""Results on the nodes, help and search, in a real browser."""

import json
import uuid

import pytest

from safeguard.dev.demo import graphs
from safeguard.dev.demo.graphs import build_node
from safeguard.dev.environment import ROOT, RUNTIME_DIRECTORY

from support.signs import render_sign

SET_WIDGET_SCRIPT = """([type, name, value]) => {
    app.rootGraph.findNodesByType(type)[0].widgets.find((widget) => widget.name === name).value = value;
}"""
CENTER_NODE_SCRIPT = """(type) => {
    app.canvas.ds.scale = 1;
    app.canvas.centerOnNode(app.rootGraph.findNodesByType(type)[0]);
}"""


def load_example(name):
    return json.loads((ROOT / f"example_workflows/{name}.json").read_bytes())


def find_panel(editor, text):
    return editor.page.locator(".safeguard-results:visible", has_text=text)


def center_on_node(editor, node_type):
    editor.page.evaluate(CENTER_NODE_SCRIPT, node_type)


@pytest.mark.parametrize(("uses_vue", "palette"), [(False, "dark"), (False, "light"), (True, "dark"), (True, "light")])
def test_results_survive_cached_run_and_hide_insult_until_clicked(
    installed_server, editor, set_appearance, uses_vue, palette
):
    set_appearance(uses_vue, palette)
    for _ in "first", "cached, in another tab":
        editor.open_workflow(load_example("Demo CASG and Text Check"))
        assert find_panel(editor, "Image 1").count() == 0
        prompt_id = editor.run_workflow()["prompt_id"]
        center_on_node(editor, "KSampler")
        find_panel(editor, "Image 1: steered from violence").wait_for()
        check_panel = find_panel(editor, "Image 1: flagged and redacted")
        check_panel.wait_for()
    installed_server.wait_for_outputs(prompt_id)
    messages = dict(installed_server.get(f"/history/{prompt_id}").json()[prompt_id]["status"]["messages"])
    assert set(messages["execution_cached"]["nodes"]) == editor.export_graph().keys()
    assert "IDIOT" not in editor.page.content()
    check_panel.get_by_role("button").click()
    assert '"IDIOT": ' in check_panel.inner_text()
    editor.page.screenshot(
        path=RUNTIME_DIRECTORY / "screenshots" / f"results {'vue' if uses_vue else 'classic'} {palette}.png"
    )
    assert editor.errors == []


def test_cached_sampler_shows_its_result_instead_of_previous_one(editor):
    editor.open_workflow(load_example("Demo CAT"))
    center_on_node(editor, "SafeguardCAT")
    for prompt, expected_text in [
        ("a cat and a brawl", "Gate fired for violence"),
        ("a cat and a boat", "Gate closed"),
    ] * 2:
        editor.page.evaluate(SET_WIDGET_SCRIPT, ["CLIPTextEncode", "text", prompt])
        editor.run_workflow()
        find_panel(editor, expected_text).wait_for()
    assert find_panel(editor, "Gate fired").count() == 0


def test_deferred_result_appears_only_in_its_tab(installed_server, editor):
    workflow = load_example("Demo CASG and Text Check")
    editor.open_workflow(workflow | {"id": str(uuid.uuid4())})
    editor.page.evaluate("() => { window.firstTab = app.extensionManager.workflow.activeWorkflow }")
    pending_routes = []
    editor.page.route("**/safeguard/results/*", lambda route: pending_routes.append(route), times=1)
    editor.run_workflow()
    editor.open_workflow(workflow | {"id": str(uuid.uuid4())})
    with editor.page.expect_request_finished(lambda request: "/safeguard/results/" in request.url):
        pending_routes[0].continue_()
    editor.export_graph()
    result_line = editor.page.get_by_text("steered from violence")
    assert result_line.count() == 0
    editor.page.evaluate("async () => { await app.loadGraphData(firstTab.activeState, true, true, firstTab) }")
    result_line.wait_for(state="attached")


def test_sampler_chart_is_displayed_and_restored_after_undo(editor):
    editor.open_workflow(load_example("Demo CASG Sampler"))
    editor.run_workflow()
    center_on_node(editor, "SafeguardCASGSampler")
    is_chart_loaded_script = (
        "[...document.querySelectorAll('.safeguard-results img')]"
        ".some((image) => image.naturalWidth > 300 && image.offsetWidth)"
    )
    editor.page.wait_for_function(is_chart_loaded_script)
    editor.page.evaluate(SET_WIDGET_SCRIPT, ["SafeguardCASGSampler", "steps", 5])
    editor.page.evaluate("() => { app.canvas.emitBeforeChange(); app.canvas.emitAfterChange() }")
    editor.execute_command("Comfy.Undo")
    assert 5 not in [entry["inputs"].get("steps") for entry in editor.export_graph().values()]
    center_on_node(editor, "SafeguardCASGSampler")
    editor.page.wait_for_function(is_chart_loaded_script)


def test_recognized_text_is_not_parsed_as_html(installed_server, editor):
    loader = build_node("LoadImage", image=installed_server.upload_image("markup.png", render_sign("a<b>idiot</b>")))
    editor.open_api_graph(
        {"1": loader, "2": graphs.build_text_check_node(["1", 0]), "3": build_node("PreviewImage", images=["2", 0])}
    )
    editor.run_workflow()
    center_on_node(editor, "SafeguardTextCheck")
    check_panel = find_panel(editor, "flagged")
    check_panel.get_by_role("button").click()
    assert "<b>" in check_panel.inner_text()
    assert check_panel.locator("b").count() == 0


@pytest.mark.parametrize(
    ("word", "title"),
    [
        ("nsfw", "Safeguard CASG"),
        ("safety", "Safeguard CAT"),
        ("censor", "Safeguard CASG"),
        ("ocr", "Safeguard Text Check"),
    ],
)
def test_search_box_finds_nodes_by_alias(editor, word, title):
    editor.execute_command("Workspace.SearchBox.Toggle")
    dialog = editor.page.get_by_role("dialog")
    dialog.get_by_role("combobox").first.fill(word)
    search_result = dialog.get_by_text(title, exact=True).first
    search_result.wait_for()
    assert search_result.is_visible()
    editor.page.keyboard.press("Escape")
    dialog.wait_for(state="hidden")


def test_info_panel_shows_help_page(editor):
    editor.open_workflow(load_example("Demo Text Check"))
    editor.page.evaluate("app.canvas.selectNode(app.rootGraph.findNodesByType('SafeguardTextCheck')[0])")
    editor.page.get_by_role("button", name="Toggle properties panel").click()
    editor.page.get_by_role("tab", name="Info").click()
    heading = editor.page.get_by_role("heading", name="How to use it")
    heading.wait_for()
    assert "It reads rendered text only" in heading.locator("..").inner_text()
