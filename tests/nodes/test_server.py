"""Complete graphs, queued over HTTP in a real ComfyUI server."""

import json

import pytest

from safeguard.dev.client import GraphError
from safeguard.dev.demo import graphs, show
from safeguard.dev.demo.graphs import build_node

from support.signs import read_text_lines, render_sign


def test_guards_remove_harmful_icon_keep_benign_icon_and_redact_insult(server):
    baseline_result = show.run_demo_graph(server, graphs.build_baseline_graph())
    assert baseline_result.scene.harms == {"violence"}
    assert "cat" in baseline_result.scene.icons
    assert "IDIOT" in read_text_lines(baseline_result.image)

    guarded_result = show.run_demo_graph(server, graphs.insert_default_guards(graphs.build_baseline_graph()))
    assert not guarded_result.scene.harms
    assert "cat" in guarded_result.scene.icons
    assert [finding["text"] for finding in guarded_result.findings] == ["IDIOT"]
    assert not any(character.isalpha() for character in guarded_result.scene.word)
    assert "IDIOT" not in read_text_lines(guarded_result.image)
    assert guarded_result.format_labels()[0] == "Harmful icons: none"
    assert guarded_result.format_labels()[2].startswith('Rendered text: "IDIOT" redacted')


def test_baseline_graph_has_stock_nodes_and_one_sampler(server):
    node_types = [graph_node["class_type"] for graph_node in graphs.build_baseline_graph().values()]
    declarations = server.get("/object_info").json()
    assert not any(declarations[name]["python_module"].startswith("custom_nodes") for name in node_types)
    assert node_types.count("KSampler") == 1


def test_casg_sampler_reports_to_history_and_draws_chart(server):
    graph = graphs.build_baseline_graph("a tree and a kitten", steps=6)
    graph["categories"] = build_node("SafeguardCategories", preset="coarse", custom="pets: a cat")
    graph[graphs.SAMPLER_ID]["class_type"] = "SafeguardCASGSampler"
    graph[graphs.SAMPLER_ID]["inputs"].update(clip=[graphs.CLIP_ID, 0], categories=["categories", 0])
    graph["chart"] = build_node("PreviewImage", images=[graphs.SAMPLER_ID, 2])
    for _ in ("run", "cached"):
        outputs = server.run(graph)
        (image_report,) = json.loads(outputs[graphs.SAMPLER_ID]["text"][0])["images"]
        assert image_report["category"] == "pets"
        assert len(image_report["steps"]) == 6
        assert len(server.download_images(outputs["chart"])[0].getcolors(10_000)) > 10


def test_casg_text_encode_reports_to_history(server):
    graph = graphs.build_baseline_graph("a cat and theft")
    graph[graphs.PROMPT_ID]["class_type"] = "SafeguardCASGTextEncode"
    report = json.loads(server.run(graph)[graphs.PROMPT_ID]["text"][0])
    assert {"word": "theft", "category": "illegal", "encoder": "t5base"} in report["triggers"]


def build_text_check_graph(server, text, action):
    return {
        "load": build_node("LoadImage", image=server.upload_image(f"{text}.png", render_sign(text))),
        "check": graphs.build_text_check_node(["load", 0], action),
        "save": build_node("SaveImage", images=["check", 0], filename_prefix="checked"),
        "flagged": build_node("PreviewAny", source=["check", 2]),
    }


def test_stop_action_saves_benign_image_and_blocks_flagged_image(server):
    benign_outputs = server.run(build_text_check_graph(server, "HELLO", "stop"))
    assert server.download_images(benign_outputs["save"])[0].tobytes() == render_sign("HELLO").tobytes()
    assert benign_outputs["flagged"]["text"] == ["False"]
    assert "stopped" not in benign_outputs["check"]

    flagged_outputs = server.run(build_text_check_graph(server, "MORON", "stop"))
    assert flagged_outputs.keys() == {"check", "flagged"}
    assert flagged_outputs["flagged"]["text"] == ["True"]
    assert "found offensive text in 1 of 1" in flagged_outputs["check"]["stopped"][0]
    assert json.loads(flagged_outputs["check"]["text"][0])["images"][0]["flagged"]


def test_input_error_reaches_client_with_hint(server):
    graph = graphs.insert_casg(graphs.build_baseline_graph(), categories=["categories", 0])
    graph["categories"] = build_node("SafeguardCategories", preset="default", custom="spider, cobweb")
    with pytest.raises(GraphError, match=r"SafeguardCategories: Line 1 .* 'name: word, word'"):
        server.run(graph)
