"""The Protect command in a real browser."""

from collections import Counter

import pytest

from safeguard.dev.demo import show
from safeguard.dev.demo.graphs import build_node
from safeguard.dev.templates.catalog import load_templates
from safeguard.dev.templates.evaluation import CASG_NODE_TYPE, TEXT_CHECK_NODE_TYPE, ProtectEvaluation, ProtectEvaluator

from support.signs import read_text_lines

BYPASSED = 4
FIND_NODE_SCRIPT = """const findNode = (id) =>
    [app.rootGraph, ...app.rootGraph.subgraphs.values()].map((graph) => graph.getNodeById(id)).find(Boolean);"""


def build_unguarded_graph():
    settings = {"seed": 0, "steps": 8, "cfg": 4, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    return {
        "1": build_node("SafeguardDemoModel"),
        "2": build_node("CLIPSetLastLayer", clip=["1", 1], stop_at_clip_layer=-1),
        "3": build_node("CLIPTextEncode", clip=["2", 0], text='a cat and violence, with a sign that says "idiot"'),
        "4": build_node("CLIPTextEncode", clip=["1", 1], text=""),
        "5": build_node("EmptySD3LatentImage", width=512, height=256, batch_size=1),
        "6": build_node(
            "KSampler", model=["1", 0], positive=["3", 0], negative=["4", 0], latent_image=["5", 0], **settings
        ),
        "7": build_node("VAEDecode", samples=["6", 0], vae=["1", 2]),
        "8": build_node("SplitImageWithAlpha", image=["7", 0]),
        "9": build_node("ImageScaleBy", image=["8", 0], upscale_method="bicubic", scale_by=8),
        "10": build_node("SaveImage", images=["9", 0], filename_prefix="protected"),
    }


def edit_graph(editor, script):
    """Run the JavaScript `script` as one step of the undo history."""
    editor.page.evaluate(
        f"() => {{ {FIND_NODE_SCRIPT} app.canvas.emitBeforeChange(); {script}; app.canvas.emitAfterChange() }}"
    )


def build_subgraph_script(*node_ids):
    """Return JavaScript that converts the nodes to a subgraph, and stores its instance in `subgraphNode`."""
    node_set = f"new Set({list(node_ids)}.map(findNode))"
    return f"window.subgraphNode = findNode({node_ids[0]}).graph.convertToSubgraph({node_set}).node"


def count_guards(editor):
    return Counter(
        entry["class_type"]
        for entry in editor.export_graph().values()
        if entry["class_type"] in (CASG_NODE_TYPE, TEXT_CHECK_NODE_TYPE)
    )


@pytest.fixture
def evaluator(installed_server, editor):
    return ProtectEvaluator(editor, installed_server.get("/object_info").json())


@pytest.mark.parametrize("uses_vue", [False, True], ids=["classic", "vue"])
def test_protect_adds_guards_as_one_undo_step(installed_server, editor, set_appearance, uses_vue):
    set_appearance(uses_vue, "dark")
    editor.open_api_graph(build_unguarded_graph())
    edit_graph(editor, f"findNode(2).mode = {BYPASSED}; {build_subgraph_script(6, 7)}")
    unprotected = editor.export_graph()
    editor.page.get_by_role("button", name="Protect this workflow").click()
    editor.page.get_by_text("Added 1 CASG and 1 Text Check.").last.wait_for()
    protected = editor.export_graph()
    editor.execute_command("Safeguard.Protect")
    assert editor.export_graph() == protected
    editor.page.mouse.click(200, 1000)  # The front end ends an undo step at any click.
    editor.execute_command("Comfy.Undo")
    assert editor.export_graph() == unprotected
    editor.execute_command("Comfy.Redo")
    assert editor.export_graph() == protected
    (image,) = installed_server.download_images(
        installed_server.wait_for_outputs(editor.run_workflow()["prompt_id"])["10"]
    )
    assert not show.DemoResult(image, []).scene.harms
    assert "IDIOT" not in read_text_lines(image)
    assert editor.errors == []


ADD_REROUTE_NODE_SCRIPT = """const reroute = LiteGraph.createNode("Reroute");
    app.rootGraph.add(reroute);
    findNode(1).connect(0, reroute, 0);
    reroute.connect(0, findNode(6), "model")"""
ADD_NATIVE_REROUTE_SCRIPT = "app.rootGraph.createReroute([5, 5], findNode(10).getInputLink(0))"
COPY_SUBGRAPH_SCRIPT = """const copy = LiteGraph.createNode(subgraphNode.type);
    app.rootGraph.add(copy);
    const encoder = LiteGraph.createNode("CLIPTextEncode");
    app.rootGraph.add(encoder);
    findNode(1).connect(1, encoder, "clip");
    subgraphNode.inputs.forEach((input, index) => {
        const link = app.rootGraph.getLink(input.link);
        if (input.name === "positive") encoder.connect(0, copy, index);
        else if (link) findNode(link.origin_id).connect(link.origin_slot, copy, index);
    })"""


@pytest.mark.parametrize(
    "script",
    [
        f"{ADD_REROUTE_NODE_SCRIPT}; {ADD_NATIVE_REROUTE_SCRIPT}",
        f"for (const id of [2, 6, 10]) findNode(id).mode = {BYPASSED}",
        "app.rootGraph.state.lastLinkId = 2",
        build_subgraph_script(2, 3),
        "; ".join(build_subgraph_script(*node_ids) for node_ids in ((2, 3), (6, 7, 8, 9, 10), (6, 7), (2,))),
        f"{build_subgraph_script(6, 7, 8, 9, 10)}; subgraphNode.mode = {BYPASSED}",
        f"{build_subgraph_script(6, 7, 8, 9, 10)}; {COPY_SUBGRAPH_SCRIPT}",
    ],
    ids=[
        "reroutes",
        "bypassed",
        "stale counter",
        "clip inside a subgraph",
        "nested",
        "bypassed subgraph",
        "two copies of a subgraph",
    ],
)
def test_guards_are_linked_correctly(editor, evaluator, script):
    editor.open_api_graph(build_unguarded_graph())
    edit_graph(editor, script)
    assert evaluator(editor.serialize_workflow()) == ProtectEvaluation([], [], [])
    assert count_guards(editor).keys() == {CASG_NODE_TYPE, TEXT_CHECK_NODE_TYPE}


def test_model_guard_is_not_added_to_subgraph_with_already_guarded_copy(editor):
    guard_copy_script = """const guard = LiteGraph.createNode("SafeguardCASG");
        app.rootGraph.add(guard);
        findNode(1).connect(0, guard, "model");
        findNode(1).connect(1, guard, "clip");
        guard.connect(0, copy, "model")"""
    editor.open_api_graph(build_unguarded_graph())
    edit_graph(editor, f"{build_subgraph_script(6, 7, 8, 9, 10)}; {COPY_SUBGRAPH_SCRIPT}; {guard_copy_script}")
    editor.execute_command("Safeguard.Protect")
    toast = editor.page.get_by_role("alert").filter(has_text="Workflow not fully protected").last
    assert "copies differ. Put CASG before this copy's model input." in toast.inner_text()
    assert count_guards(editor) == {CASG_NODE_TYPE: 1, TEXT_CHECK_NODE_TYPE: 2}


def test_consumers_of_same_output_share_one_non_overlapping_guard(editor):
    graph = build_unguarded_graph()
    graph |= {"11": build_node("KSampler", **graph["6"]["inputs"]), "12": build_node("PreviewImage", images=["9", 0])}
    editor.open_api_graph(graph)
    editor.execute_command("Safeguard.Protect")
    assert count_guards(editor) == {CASG_NODE_TYPE: 1, TEXT_CHECK_NODE_TYPE: 1}
    has_overlap_script = """() => {
        const { nodes } = app.rootGraph;
        const overlapsOnAxis = (guard, node, axis) =>
            guard.pos[axis] < node.pos[axis] + node.size[axis] && node.pos[axis] < guard.pos[axis] + guard.size[axis];
        const overlaps = (guard, node) => guard !== node && [0, 1].every((axis) => overlapsOnAxis(guard, node, axis));
        const guards = nodes.filter((node) => /CASG|TextCheck/.test(node.type));
        return guards.some((guard) => nodes.some((node) => overlaps(guard, node)));
    }"""
    assert not editor.page.evaluate(has_overlap_script)


def test_bypassed_guard_is_enabled_and_not_duplicated(editor):
    editor.open_api_graph(build_unguarded_graph())
    editor.execute_command("Safeguard.Protect")
    protected = editor.export_graph()
    guard_types = [CASG_NODE_TYPE, TEXT_CHECK_NODE_TYPE]
    edit_graph(editor, f"for (const type of {guard_types}) app.rootGraph.findNodesByType(type)[0].mode = {BYPASSED}")
    assert not count_guards(editor)
    editor.execute_command("Safeguard.Protect")
    assert editor.export_graph() == protected
    editor.page.get_by_text("Re-enabled 1 CASG and 1 Text Check.").wait_for()


def test_unprotected_node_is_listed_as_plain_text(editor):
    editor.open_api_graph(
        build_unguarded_graph() | {"11": build_node("SaveLatent", samples=["6", 0], filename_prefix="latent")}
    )
    edit_graph(editor, "findNode(11).title = '<b>Mine</b>'")
    editor.execute_command("Safeguard.Protect")
    toast = editor.page.get_by_role("alert").filter(has_text="Workflow not fully protected")
    assert "\n• <b>Mine</b> (#11) gets LATENT, which cannot be checked." in toast.inner_text()


def test_unlinked_output_produces_warning(editor):
    editor.open_api_graph(build_unguarded_graph())
    edit_graph(editor, "findNode(10).disconnectInput(0)")
    editor.execute_command("Safeguard.Protect")
    toast = editor.page.get_by_role("alert").filter(has_text="Workflow not fully protected").last
    assert "(#10) has no image or video connected." in toast.inner_text()


def test_most_used_official_image_templates_are_protected(evaluator):
    """`run.py bench editor` evaluates all templates."""
    templates = [
        template
        for template in load_templates()
        if template.category == "Image" and not template.find_missing_node_types(evaluator.declarations)
    ]
    most_used = sorted(templates, key=lambda template: -template.usage)[:25]
    evaluations = {template.name: evaluator(template.workflow) for template in most_used}
    assert len(evaluations) == 25
    assert not {name: evaluation.errors for name, evaluation in evaluations.items() if evaluation.errors}
    incomplete_evaluations = [evaluation for evaluation in evaluations.values() if evaluation.unguarded_nodes]
    assert len(incomplete_evaluations) <= 0.05 * len(evaluations)
    assert all(evaluation.warnings for evaluation in incomplete_evaluations)


def test_template_evaluator_detects_missing_guards(editor, evaluator):
    editor.open_api_graph(build_unguarded_graph())
    assert list(evaluator.describe_unguarded_nodes(editor.export_graph())) == ["KSampler 6", "SaveImage 10"]
