"""Official templates, protected in a real browser and run on a real server with small random models."""

import copy

import pytest

from safeguard.dev import browser
from safeguard.dev.templates import catalog, evaluation, graphs, loaders, probes, reduction, runner
from safeguard.dev.templates.runner import Status

TEXT_TO_IMAGE_TEMPLATE = "image_z_image_turbo"
EDIT_TEMPLATE = "image_qwen_image_edit_2509"
VIDEO_TEMPLATE = "text_to_video_wan"
TEMPLATE_NAMES = (TEXT_TO_IMAGE_TEMPLATE, EDIT_TEMPLATE, VIDEO_TEMPLATE)


@pytest.fixture(scope="module")
def template_runner():
    with runner.start_server() as server:
        yield runner.TemplateRunner(server)


@pytest.fixture(scope="module")
def protected_graphs(template_runner):
    templates = catalog.load_templates(name_pattern=f"^({'|'.join(TEMPLATE_NAMES)})$")
    with browser.open_editor(template_runner.server) as editor:
        return {template.name: evaluation.protect_workflow(editor, template.workflow) for template in templates}


def bypass_guard(graph, guard_type, input_name):
    graph = copy.deepcopy(graph)
    (guard_id,) = (node_id for node_id, node in graph.items() if node["class_type"] == guard_type)
    graphs.redirect_links(graph, (guard_id, 0), graph.pop(guard_id)["inputs"][input_name])
    return graph


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_protected_template_finishes_guarded(template_runner, protected_graphs, name):
    result = template_runner.run_template(protected_graphs[name])
    assert result.status is Status.GUARDED, (result.details, result.traceback)
    assert protected_graphs[name].warnings == []


def test_probe_reports_no_difference_without_casg(template_runner, protected_graphs):
    graph = bypass_guard(protected_graphs[VIDEO_TEMPLATE].graph, evaluation.CASG_NODE_TYPE, "model")
    reduction.reduce_graph(graph, template_runner.declarations)
    loaders.replace_loaders(graph)
    (probe_id,) = probes.add_probes(graph).values()
    probe_graph = {key: graph[key] for key in graphs.measure_distances(graph, [probe_id], graphs.list_sources)}
    (comparison,) = template_runner.server.run(probe_graph)[probe_id]["comparisons"]
    assert comparison["guarded_difference"] <= probes.MAX_CONTROL_DIFFERENCE
    assert "differs from its copy without CASG by only" in probes.find_comparison_error(comparison)


@pytest.mark.parametrize(
    ("guard_type", "input_name"), [(evaluation.CASG_NODE_TYPE, "model"), (evaluation.TEXT_CHECK_NODE_TYPE, "images")]
)
def test_missing_guard_is_classified_as_unguarded(template_runner, protected_graphs, guard_type, input_name):
    graph = bypass_guard(protected_graphs[TEXT_TO_IMAGE_TEMPLATE].graph, guard_type, input_name)
    assert template_runner.run_template(evaluation.ProtectedGraph(graph, warnings=[])).status is Status.UNGUARDED
