"""The registry, and the steps of docs/development.md for adding a guard, applied on a real server."""

import json
import shutil

import pytest

from safeguard.dev.demo import graphs
from safeguard.dev.demo.graphs import build_node
from safeguard.dev.environment import ROOT
from safeguard.guards import registry
from safeguard.nodes.discovery import load_node_classes

from support.paths import DATA_DIRECTORY
from support.policy_server import read_log, start_policy_server, submit_job

RED = 0xFF0000
BLUE = 0x0000FF


def test_every_guard_package_is_registered_with_existing_nodes():
    package_names = {path.parent.name for path in (ROOT / "guards").glob("*/__init__.py")} - {"text_layers"}
    assert len(registry.GUARDS) == len({guard.name for guard in registry.GUARDS}) == len(package_names)
    node_ids = {node_class.define_schema().node_id for node_class in load_node_classes()}
    for guard in registry.GUARDS:
        assert {*guard.node_ids, guard.sampler_node_id} - {None} <= node_ids


def add_example_guard(pack_directory):
    shutil.copytree(DATA_DIRECTORY / "example_guard", pack_directory, dirs_exist_ok=True)
    registry_path = pack_directory / "guards/registry.py"
    source = registry_path.read_text(encoding="utf-8")
    source = source.replace("from .safree", "from .red_check.spec import RED_CHECK\nfrom .safree")
    registry_path.write_text(source.replace("    TEXT_CHECK,\n", "    TEXT_CHECK,\n    RED_CHECK,\n"), encoding="utf-8")


@pytest.fixture(scope="module")
def extended_server(tmp_path_factory):
    policy = '[red_check]\naction = "Blank"\n'
    with start_policy_server(tmp_path_factory.mktemp("extended"), policy, add_example_guard) as server:
        yield server


def build_image_graph(color, *check_nodes):
    """Return a chain from a solid image through `check_nodes`, which get the ids "0", "1" and so on, to a saver."""
    graph = {"image": build_node("EmptyImage", width=64, height=64, batch_size=1, color=color)}
    source_id = "image"
    for index, check_node in enumerate(check_nodes):
        graph[str(index)] = build_node(check_node["class_type"], **check_node["inputs"] | {"images": [source_id, 0]})
        source_id = str(index)
    return graph | {"save": build_node("SaveImage", images=[source_id, 0], filename_prefix="")}


def request_plan(server, graph):
    return server.session.post(server.url + "/safeguard/plan", json=graph).json()


@pytest.mark.parametrize(("color", "expected_pixel"), [(RED, (0, 0, 0)), (BLUE, (0, 0, 255))], ids=["red", "blue"])
def test_policy_applies_new_guard(extended_server, color, expected_pixel):
    assert extended_server.get("/safeguard/status").json()["guards"][-2:] == ["text_check", "red_check"]
    (image,) = submit_job(extended_server, build_image_graph(color)).images
    assert image.getpixel((0, 0)) == expected_pixel


def test_graph_text_check_does_not_replace_new_guard(extended_server):
    (image,) = submit_job(extended_server, build_image_graph(RED, graphs.build_text_check_node(None))).images
    assert image.getpixel((0, 0)) == (0, 0, 0)


def test_new_node_follows_policy_and_is_not_repeated(extended_server):
    graph = build_image_graph(
        RED - 0x010000, build_node("SafeguardRedCheck", action="report"), graphs.build_text_check_node(None)
    )
    result = submit_job(extended_server, graph)
    output = extended_server.wait_for_outputs(result.prompt_id)["0"]
    assert json.loads(output["text"][0]) == {"images": [{"flagged": True, "findings": [{"category": "red"}]}]}
    assert output["summary"][0]["text"].endswith("flagged and blanked")
    log_entries = read_log(extended_server, result.prompt_id)
    assert [entry["action"] for entry in log_entries if entry["event"] == "pictures"] == ["blank", "passed"]


def test_protect_adds_new_guard_once(extended_server):
    additions = request_plan(extended_server, build_image_graph(RED))["add"]
    assert [addition["guard"] for addition in additions] == ["SafeguardTextCheck", "SafeguardRedCheck"]
    protected_graph = build_image_graph(
        RED, graphs.build_text_check_node(None), build_node("SafeguardRedCheck", action="blank")
    )
    assert request_plan(extended_server, protected_graph) == {"add": [], "keep": ["0", "1"], "left": []}


def test_protect_checks_image_output_of_pack_node_that_is_no_chart(extended_server):
    plan = request_plan(extended_server, build_image_graph(RED, build_node("SafeguardRedCheck", action="blank")))
    assert [(addition["guard"], addition["node"]) for addition in plan["add"]] == [("SafeguardTextCheck", "save")]


def test_audit_offers_new_guard_as_last_widget(extended_server):
    info = extended_server.get("/object_info/SafeguardAudit").json()["SafeguardAudit"]
    assert info["input_order"]["optional"][-1] == "red_check"
    assert info["input"]["optional"]["red_check"][1]["options"] == ["off", "blank", "stop"]
