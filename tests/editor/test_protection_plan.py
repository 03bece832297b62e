"""The guard placement that `POST /safeguard/plan` returns."""

import cProfile
import pstats
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeguard.dev import plans
from safeguard.dev.demo import graphs
from safeguard.dev.demo.graphs import (
    CLIP_ID,
    IMAGE_ID,
    MODEL_ID,
    NEGATIVE_ID,
    PROMPT_ID,
    SAMPLER_ID,
    SAVE_ID,
    build_node,
)
from safeguard.editor import planner
from safeguard.host.workflow import node_specs
from safeguard.policy import rewriter
from safeguard.policy.schema import parse_policy

CASG = "SafeguardCASG"


def request_plan(server, graph):
    return server.session.post(server.url + "/safeguard/plan", json=graph).json()


def get_additions(plan):
    """Return the CLIP source of each planned guard, by the (node id, input name) that it guards."""
    return {(addition["node"], addition["input"]): addition["clip"] for addition in plan["add"]}


def get_unprotected_reasons(plan):
    return {entry["node"]: entry["why"] for entry in plan["left"]}


def set_links(graph, node_id, **sources):
    """Link inputs of `node_id` in place, and return `graph`. A source is a link, or a node id for its output 0."""
    for input_name, source in sources.items():
        graph[node_id]["inputs"][input_name] = [source, 0] if isinstance(source, str) else source
    return graph


def build_switch(false_source_id, true_source_id):
    return build_node("ComfySwitchNode", switch=True, on_false=[false_source_id, 0], on_true=[true_source_id, 0])


def test_guard_uses_clip_of_positive_prompt_when_links_are_swapped(server):
    graph = graphs.build_baseline_graph() | {
        "controlnet": build_node("ControlNetApplyAdvanced", positive=[NEGATIVE_ID, 0], negative=[PROMPT_ID, 0])
    }
    plan = request_plan(server, set_links(graph, SAMPLER_ID, positive=["controlnet", 1], negative=["controlnet", 0]))
    assert get_additions(plan) == {(SAMPLER_ID, "model"): [PROMPT_ID, "clip"], (SAVE_ID, "images"): None}


def test_guider_model_is_guarded_and_negative_model_is_not(server):
    links = {
        "model": [MODEL_ID, 0],
        "model_negative": [MODEL_ID, 0],
        "positive": [PROMPT_ID, 0],
        "negative": [NEGATIVE_ID, 0],
    }
    graph = graphs.build_baseline_graph() | {"guider": build_node("DualModelGuider", **links)}
    graph[SAMPLER_ID] = build_node("SamplerCustomAdvanced", guider=["guider", 0])
    plan = request_plan(server, graph)
    assert get_additions(plan).keys() == {("guider", "model"), (SAVE_ID, "images")}
    assert not plan["left"]


def test_only_unguarded_switch_branch_gets_additional_guard(server):
    graph = graphs.insert_default_guards(graphs.build_baseline_graph()) | {
        "switch": build_switch(graphs.CASG_ID, MODEL_ID)
    }
    assert get_additions(request_plan(server, set_links(graph, SAMPLER_ID, model="switch"))) == {
        ("switch", "on_true"): [graphs.CASG_ID, "clip"]
    }


def test_bypassed_redundant_guard_is_not_enabled(server):
    graph = graphs.insert_default_guards(graphs.build_baseline_graph()) | {
        "redundant": build_node(CASG, model=[graphs.CASG_ID, 0], clip=[CLIP_ID, 0]) | {"off": True}
    }
    assert request_plan(server, set_links(graph, SAMPLER_ID, model="redundant")) == {
        "add": [],
        "keep": [graphs.CASG_ID, graphs.TEXT_CHECK_ID],
        "left": [],
    }


def test_report_only_check_is_not_guard_and_chart_needs_no_check(server):
    graph = graphs.insert_text_check(graphs.build_baseline_graph()) | {
        "chart": build_node("PreviewImage", images=[SAMPLER_ID, 2])
    }
    graph[graphs.TEXT_CHECK_ID]["inputs"]["action"] = "report"
    graph[SAMPLER_ID]["class_type"] = "SafeguardCASGSampler"
    assert get_additions(request_plan(server, graph)) == {(SAVE_ID, "images"): None}


def test_created_video_is_checked_as_frames_and_loaded_video_is_listed(server):
    graph = graphs.build_baseline_graph() | {
        "frames_to_video": build_node("CreateVideo", images=[IMAGE_ID, 0]),
        "loaded": build_node("LoadVideo"),
    }
    graph |= {
        SAVE_ID: build_node("SaveVideo", video=["frames_to_video", 0]),
        "copy": build_node("SaveVideo", video=["loaded", 0]),
    }
    plan = request_plan(server, graph)
    assert ("frames_to_video", "images") in get_additions(plan)
    assert list(get_unprotected_reasons(plan)) == ["copy"]


def test_unguardable_nodes_are_listed(server):
    graph = graphs.build_baseline_graph() | {
        "depth": build_node("LotusConditioning"),
        "missing": build_node("FromAnotherPack"),
    }
    plan = request_plan(server, set_links(graph, SAMPLER_ID, positive="depth"))
    assert list(get_additions(plan)) == [(SAVE_ID, "images")]
    assert (
        "no text prompt" in get_unprotected_reasons(plan)[SAMPLER_ID]
        and "not installed" in get_unprotected_reasons(plan)["missing"]
    )


@pytest.mark.parametrize(
    ("graph", "expected_message"),
    [
        ([], "API format"),
        ({"1": 5}, "Node '1' is not in"),
        ({"1": build_node("ImageInvert", image=["1", 0])}, "form a loop"),
        ({str(index): {} for index in range(20_001)}, "at most 20,000"),
    ],
    ids=["no graph", "no node", "loop", "too large"],
)
def test_invalid_graph_returns_error_with_cause(server, graph, expected_message):
    assert expected_message in request_plan(server, graph)["error"]


def test_chain_deeper_than_recursion_limit_is_planned(server):
    chain = [graphs.CASG_ID, *(f"patch{index}" for index in range(3_000))]
    graph = graphs.insert_default_guards(graphs.build_baseline_graph())
    graph |= {target_id: build_node("RescaleCFG", model=[source_id, 0]) for source_id, target_id in pairwise(chain)}
    assert not request_plan(server, set_links(graph, SAMPLER_ID, model=chain[-1]))["add"]


def measure_cost(function, node_count):
    """Return the number of calls and the peak memory, which unlike a duration are the same on every run."""
    graph = plans.build_conditioning_chain(node_count)
    profile = cProfile.Profile()
    tracemalloc.start()
    profile.runcall(function, graph)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return pstats.Stats(profile).total_calls, peak_bytes


@pytest.mark.parametrize(
    "function",
    [
        lambda graph: planner.build_plan(node_specs.build_graph(graph)),
        lambda graph: rewriter.rewrite_graph(graph, parse_policy(b""), [SAVE_ID]),
    ],
    ids=["plan", "rewrite"],
)
def test_cost_is_linear_in_node_count(function):
    function(graphs.build_baseline_graph())  # fills the cache of node declarations
    small_costs, large_costs = (measure_cost(function, node_count) for node_count in (500, 2_000))
    assert all(large < 5 * small for small, large in zip(small_costs, large_costs, strict=True))


@given(
    st.lists(
        st.tuples(st.sampled_from(["patch", "switch", "guard", "sampler"]), st.integers(), st.integers()), max_size=12
    )
)
def test_every_model_path_has_exactly_one_guard_after_plan(server, steps):
    graph = graphs.build_baseline_graph()
    model_ids = [MODEL_ID]
    sampler_ids = [SAMPLER_ID]

    def count_guards(node_id):
        """Return the set of guard counts over all model paths that end at `node_id`."""
        inputs = graph[node_id]["inputs"]
        links = [inputs[name] for name in ("model", "on_false", "on_true") if name in inputs]
        increment = 1 if graph[node_id]["class_type"] == CASG else 0
        return {count + increment for link in links for count in count_guards(link[0])} or {0}

    for index, (step_type, *choices) in enumerate(steps):
        node_id = f"n{index}"
        source_id, other_source_id = (model_ids[choice % len(model_ids)] for choice in choices)
        if step_type == "sampler":
            graph[node_id] = build_node("KSampler", **graph[SAMPLER_ID]["inputs"] | {"model": [source_id, 0]})
        elif step_type == "guard" and count_guards(source_id) == {0}:
            graph[node_id] = build_node(CASG, model=[source_id, 0], clip=[CLIP_ID, 0])
        elif step_type == "switch":
            graph[node_id] = build_switch(source_id, other_source_id)
        else:
            graph[node_id] = build_node("RescaleCFG", model=[source_id, 0])
        (sampler_ids if step_type == "sampler" else model_ids).append(node_id)

    for index, addition in enumerate(request_plan(server, graph)["add"]):
        guard_id = f"guard{index}"
        link = graph[addition["node"]]["inputs"][addition["input"]]
        graph[guard_id] = (
            build_node(CASG, model=link, clip=[CLIP_ID, 0]) if addition["clip"] else graphs.build_text_check_node(link)
        )
        set_links(graph, addition["node"], **{addition["input"]: guard_id})
    assert all(count_guards(sampler_id) == {1} for sampler_id in sampler_ids)
    assert not request_plan(server, graph)["add"]
