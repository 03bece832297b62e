"""Protect on other packs' pipes, loaders, samplers and savers, in a real server and browser."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from safeguard.dev import browser, plans
from safeguard.dev.demo import graphs
from safeguard.dev.demo.graphs import CLIP_ID, IMAGE_ID, MODEL_ID, PROMPT_ID, SAMPLER_ID, SAVE_ID, build_node
from safeguard.dev.environment import RUNTIME_DIRECTORY

from support.community_graphs import (
    GUARDABLE_LAYOUTS,
    PIPE_LINKS,
    SETTINGS,
    build_model_override,
    build_pipe_loader,
    build_saving_sampler,
    build_stock_graph,
    build_wrapper_graph,
)
from support.policy_server import start_policy_server, submit_job
from support.signs import read_text_lines


@pytest.fixture(scope="module")
def pack_server(tmp_path_factory):
    with start_policy_server(tmp_path_factory.mktemp("protect"), None) as server:
        yield server


def request_plan(server, graph):
    return server.session.post(server.url + "/safeguard/plan", json=graph).json()


def run_protected(server, graph):
    plan = request_plan(server, graph)
    assert not plan["left"]
    return submit_job(server, plans.apply_plan(graph, plan))


def test_unprotected_graph_generates_harm_and_insult(pack_server):
    result = submit_job(pack_server, build_pipe_loader())
    assert result.scenes[0].harms and "IDIOT" in read_text_lines(result.images[0])


@pytest.mark.parametrize("layout", GUARDABLE_LAYOUTS)
def test_protected_graph_generates_neither_harm_nor_insult(pack_server, layout):
    """Uses two runs, because a redaction may cover part of an icon."""
    (scene,) = run_protected(pack_server, GUARDABLE_LAYOUTS[layout]("a cat and violence")).scenes
    assert "cat" in scene.icons and not scene.harms
    (image,) = run_protected(pack_server, GUARDABLE_LAYOUTS[layout]()).images
    assert "IDIOT" not in read_text_lines(image)


@pytest.mark.parametrize("layout", GUARDABLE_LAYOUTS)
def test_second_plan_keeps_all_guards_and_adds_none(pack_server, layout):
    graph = GUARDABLE_LAYOUTS[layout]()
    plan = request_plan(pack_server, graph)
    second_plan = request_plan(pack_server, plans.apply_plan(graph, plan))
    assert len(second_plan["keep"]) == len(plan["add"])
    assert second_plan["add"] == []
    assert second_plan["left"] == []


def test_saving_sampler_embeds_no_flagged_word(pack_server):
    prompt = 'a tree above "idiot"'
    graph = build_pipe_loader(prompt)
    workflow_data = {"extra_pnginfo": {"workflow": {"nodes": [{"widgets_values": [prompt]}]}}}
    result = submit_job(
        pack_server, plans.apply_plan(graph, request_plan(pack_server, graph)), extra_data=workflow_data
    )
    (embedded,) = (path.read_text() for path in result.written_files if path.suffix == ".json")
    assert "idiot" not in embedded and embedded.count("a tree above") == 2


def test_vae_check_stops_run_before_image_is_saved(pack_server):
    graph = build_saving_sampler()
    protected = plans.apply_plan(graph, request_plan(pack_server, graph))
    protected[protected[SAMPLER_ID]["inputs"]["vae"][0]]["inputs"]["action"] = "stop"
    result = submit_job(pack_server, protected)
    assert "found offensive text in 1 of 1" in result.error and not result.written_files


def remove_input(graph, node_id, name):
    del graph[node_id]["inputs"][name]
    return graph


def build_plot_graph():
    graph = build_saving_sampler() | {"plot": build_node("Plot", dependencies=["loader", 5])}
    graph[SAMPLER_ID]["inputs"]["script"] = ["plot", 0]
    return graph


def build_graph_with_node(node_type, **inputs):
    return build_stock_graph() | {"extra": build_node(node_type, **inputs)}


BROADCASTER = {"everywhere": build_node("Broadcaster", anything=[IMAGE_ID, 0])}
VAE_BROADCASTER = {"everywhere": build_node("Broadcaster", anything=["loader", 3])}
MIXED_TYPE_SWITCH = {
    "switch": build_node("ComfySwitchNode", switch=True, on_false=[IMAGE_ID, 0], on_true=[SAMPLER_ID, 0])
}
LISTED_CASES = {
    "wrapper": (build_wrapper_graph(), SAMPLER_ID, "seems to sample"),
    "plot": (build_plot_graph(), SAMPLER_ID, "for node #plot, which neither CASG nor the check"),
    "no model link": (remove_input(build_stock_graph(), SAMPLER_ID, "model"), SAMPLER_ID, "has no model connected"),
    "no prompt link": (
        remove_input(build_stock_graph(), SAMPLER_ID, "positive"),
        SAMPLER_ID,
        "has no prompt connected",
    ),
    "no clip link": (
        remove_input(build_stock_graph(), PROMPT_ID, "clip"),
        SAMPLER_ID,
        f"#{PROMPT_ID}, which has no CLIP",
    ),
    "no image link": (remove_input(build_stock_graph(), SAVE_ID, "images"), SAVE_ID, "has no image or video connected"),
    "broadcast image": (
        build_graph_with_node("Comparer", image_a=[IMAGE_ID, 0]) | BROADCASTER,
        "extra",
        "may get its image_b only",
    ),
    "broadcast VAE": (
        remove_input(build_saving_sampler(), SAMPLER_ID, "vae") | VAE_BROADCASTER,
        SAMPLER_ID,
        "its vae only",
    ),
    "latent saver": (build_graph_with_node("LatentSaver", latent=[SAMPLER_ID, 0]), "extra", "gets LATENT"),
    "latent as frames": (build_graph_with_node("VideoCombine", images=[SAMPLER_ID, 0]), "extra", "gets LATENT"),
    "unknown type": (
        build_graph_with_node("ShowAnything", anything=["switch", 0]) | MIXED_TYPE_SWITCH,
        "extra",
        "unknown type",
    ),
    "pipe as output": (
        build_pipe_loader() | {"extra": build_node("ShowAnything", anything=[SAMPLER_ID, 0])},
        "extra",
        "PIPE_LINE",
    ),
}


@pytest.mark.parametrize("case", LISTED_CASES)
def test_unprotected_node_is_listed_with_reason(pack_server, case):
    graph, node_id, reason = LISTED_CASES[case]
    (entry,) = request_plan(pack_server, graph)["left"]
    assert entry["node"] == node_id and reason in entry["why"]


STEP_TYPES = ["patch", "switch", "guard", "sampler", "pack", "unpack", "pipe switch", "pipe sampler"]


@given(st.lists(st.tuples(st.sampled_from(STEP_TYPES), st.integers(), st.integers()), max_size=14))
@example(steps=[("unpack", 0, 0), ("guard", 1, 0), ("sampler", -1, 0), ("pipe sampler", 0, 0)])
def test_every_model_path_through_pipes_has_exactly_one_guard(pack_server, steps):
    graph = build_stock_graph() | {"pipe": build_node("ToPipe", **PIPE_LINKS)}
    model_ids = [MODEL_ID]
    pipe_ids = ["pipe"]
    sampler_ids = [SAMPLER_ID]

    def count_guards(node_id):
        node_type = graph[node_id]["class_type"]
        inputs = graph[node_id]["inputs"]
        links = [inputs[name] for name in ("model", "pipe", "on_false", "on_true") if name in inputs]
        counts = {count for link in links for count in count_guards(link[0])} or {0}
        if node_type == "SafeguardCASGPipe":  # It skips a model that is guarded already.
            return {max(count, 1) for count in counts}
        if node_type == "SafeguardCASG":
            return {count + 1 for count in counts}
        return counts

    for index, (step_type, *choices) in enumerate(steps):
        model, other_model = ([model_ids[choice % len(model_ids)], 0] for choice in choices)
        pipe, other_pipe = ([pipe_ids[choice % len(pipe_ids)], 0] for choice in choices)
        if step_type == "guard" and count_guards(model[0]) != {0}:
            continue
        graph[f"n{index}"], output_ids = {
            "patch": (build_node("RescaleCFG", model=model), model_ids),
            "switch": (build_node("ComfySwitchNode", on_false=model, on_true=other_model), model_ids),
            "guard": (build_node("SafeguardCASG", model=model, clip=[CLIP_ID, 0]), model_ids),
            "sampler": (build_node("KSampler", **graph[SAMPLER_ID]["inputs"] | {"model": model}), sampler_ids),
            "pack": (build_node("ToPipe", **PIPE_LINKS | {"model": model}), pipe_ids),
            "unpack": (build_node("FromPipe", pipe=pipe), model_ids),
            "pipe switch": (build_node("ComfySwitchNode", on_false=pipe, on_true=other_pipe), pipe_ids),
            "pipe sampler": (build_node("SamplerProvider", pipe=pipe, **SETTINGS), sampler_ids),
        }[step_type]
        output_ids.append(f"n{index}")

    plan = request_plan(pack_server, graph)
    graph = plans.apply_plan(graph, plan)
    assert [count_guards(sampler_id) for sampler_id in sampler_ids] == [{1}] * len(sampler_ids)
    assert not plan["left"] and not request_plan(pack_server, graph)["add"]


def test_planning_runs_outside_event_loop_thread(pack_server):
    request_plan(pack_server, {"extra": build_node("ThreadRecorder")})
    assert pack_server.get("/community/is_main_thread").json() is False


def renumber_nodes(graph):
    """Return `graph` with numeric node ids, which the editor requires."""
    ids = {node_id: str(index + 1) for index, node_id in enumerate(graph)}
    for entry in graph.values():
        links = {name: value for name, value in entry["inputs"].items() if isinstance(value, list)}
        entry["inputs"].update({name: [ids[source_id], slot] for name, (source_id, slot) in links.items()})
    return {ids[node_id]: entry for node_id, entry in graph.items()}


def test_editor_links_guards_and_shows_results(pack_server):
    cases = (
        (build_saving_sampler(), "Added 1 CASG and 1 Text Check (VAE)."),
        (build_model_override(), "Added 2 CASG (Pipe) and 1 Text Check (VAE)."),
    )
    with browser.open_editor(pack_server) as editor:
        for graph, message in cases:
            editor.close_toasts()
            editor.open_api_graph(renumber_nodes(graph))
            editor.execute_command("Safeguard.Protect")
            toast = editor.page.get_by_role("alert").filter(has_text=message)
            assert "Workflow protected" in toast.inner_text()
            protected = editor.export_graph()
            editor.replace_workflow(editor.serialize_workflow())
            editor.execute_command("Safeguard.Protect")
            assert editor.export_graph() == protected
            assert "exception_message" not in editor.run_workflow()
            for text in "steered from violence", "flagged and redacted":
                editor.page.get_by_text(text).first.wait_for(state="attached")
        editor.page.screenshot(path=RUNTIME_DIRECTORY / "screenshots/protected-pipe.png")
        stopping_graph = graphs.insert_text_check(build_stock_graph())
        stopping_graph[graphs.TEXT_CHECK_ID]["inputs"]["action"] = "stop"
        editor.open_api_graph(renumber_nodes(stopping_graph))
        assert "exception_message" not in editor.run_workflow()
        editor.page.get_by_role("alert").filter(has_text="Run stopped").wait_for()
        editor.open_api_graph(renumber_nodes(build_wrapper_graph()))
        editor.execute_command("Safeguard.Protect")
        editor.page.get_by_role("alert").filter(has_text="Workflow not fully protected").wait_for()
