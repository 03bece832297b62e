"""Core loops under a policy, on a real server. `loop_pack.py` imitates them where the host has none."""

import pytest
from PIL import ImageOps

from safeguard.dev.demo.graphs import (
    CLIP_ID,
    IMAGE_ID,
    MODEL_ID,
    NEGATIVE_ID,
    PROMPT_ID,
    SAMPLER_ID,
    SAVE_ID,
    VAE_ID,
    build_node,
)
from safeguard.host.workflow.loops import is_unrolled_body

from support.paths import SUPPORT_DIRECTORY
from support.policy_server import build_demo_graph, read_log, run_before_pack, start_policy_server, submit_job
from support.signs import read_text_lines, render_sign

POLICY = '[prompt_check]\nenabled = true\n[words]\ndeny = "garden"\n'
LATENT = "6"
DECODE = "9"
INDEX, ITEM, CARRIED = (["start", slot] for slot in (0, 3, 4))
HARMFUL_PROMPT = "a cat and violence"


@pytest.fixture(scope="module")
def policy_server(tmp_path_factory):
    source = (SUPPORT_DIRECTORY / "loop_pack.py").read_text(encoding="utf-8")
    with start_policy_server(tmp_path_factory.mktemp("loops"), POLICY, run_before_pack(source)) as server:
        yield server


def create_start_loop(items=None, iteration_count=2, **inputs):
    mode = {"mode": "List", "mode.list": items} if items else {"mode": "simple", "mode.num_iterations": iteration_count}
    return build_node("StartLoop", cache_iterations=False, **mode, **inputs)


def create_end_loop(output_value, accumulate=False, **inputs):
    return build_node("EndLoop", output_value=output_value, accumulate=accumulate, **inputs)


def create_list(*node_ids):
    return build_node("CreateList", **{f"inputs.input{index}": [node_id, 0] for index, node_id in enumerate(node_ids)})


def create_texts(*texts):
    entries = {f"text{index}": build_node("PrimitiveString", value=text) for index, text in enumerate(texts)}
    return entries | {"texts": create_list(*entries)}


def create_encoder_node(text, clip=CLIP_ID):
    return build_node("CLIPTextEncode", clip=[clip, 0], text=text)


def build_sampling_loop(start, prompt=HARMFUL_PROMPT, end_inputs=None, **sampler_inputs):
    """Return the demo graph with its sampler in a loop that accumulates the latents."""
    return build_demo_graph(prompt, **sampler_inputs) | {
        "start": start,
        "end": create_end_loop([SAMPLER_ID, 0], accumulate=True, **end_inputs or {}),
        DECODE: build_node("VAEDecode", samples=["end", 0], vae=[VAE_ID, 0]),
    }


def load_sign(server):
    return {"load": build_node("LoadImage", image=server.upload_image("insult.png", render_sign("IDIOT")))}


def create_flip_node(image):
    return build_node("ImageFlip", image=image, flip_method="y-axis: horizontally")


def count_events(server, result, event):
    return sum(entry["event"] == event for entry in read_log(server, result.prompt_id))


def test_carried_latents_are_steered_and_only_saved_images_are_checked(policy_server):
    start = create_start_loop(initial_iteration_value=[LATENT, 0])
    graph = build_sampling_loop(start, end_inputs={"next_iteration_value": [SAMPLER_ID, 0]}, latent_image=CARRIED)
    result = submit_job(policy_server, graph)
    result.assert_guarded(image_count=2)
    assert [count_events(policy_server, result, event) for event in ("casg", "pictures")] == [2, 2]


def test_nested_loops_guard_carried_model_and_listed_conditioning(policy_server):
    inner_start = create_start_loop([PROMPT_ID, 0], parent_iteration=["outer", 0])
    graph = build_sampling_loop(inner_start, model=["outer", 4], positive=ITEM, seed=["outer", 0]) | {
        "outer": create_start_loop(initial_iteration_value=[MODEL_ID, 0]),
        "outer end": create_end_loop([IMAGE_ID, 0], accumulate=True),
        SAVE_ID: build_node("SaveImage", images=["outer end", 0], filename_prefix=""),
    }
    result = submit_job(policy_server, graph)
    result.assert_guarded(image_count=2)
    assert [count_events(policy_server, result, event) for event in ("casg", "pictures")] == [2, 2]

    # The stored graph holds the policy's nodes, and bodies that name them.
    stored = policy_server.wait_for_history(result.prompt_id)["prompt"][2]
    stored[PROMPT_ID]["inputs"]["text"] = "a garden"
    assert "(denied)" in submit_job(policy_server, stored).error


def test_expansion_inside_loop_is_guarded(policy_server):
    links = {"model": CARRIED, "clip": [CLIP_ID, 0], "vae": [VAE_ID, 0], "latent": [LATENT, 0]}
    graph = build_demo_graph() | {
        "start": create_start_loop(iteration_count=1, initial_iteration_value=[MODEL_ID, 0]),
        "expander": build_node("Expander", **links, text=HARMFUL_PROMPT, saver="SaveImage"),
        "end": create_end_loop(["expander", 0]),
        SAVE_ID: build_node("PreviewAny", source=["end", 0]),
    }
    submit_job(policy_server, graph).assert_guarded()


def test_each_listed_text_is_screened(policy_server):
    graph = build_sampling_loop(create_start_loop(["texts", 0]), ITEM, steps=1) | create_texts("a cat", "a garden")
    result = submit_job(policy_server, graph)
    assert "(denied)" in result.error
    actions = [entry["action"] for entry in read_log(policy_server, result.prompt_id) if entry["event"] == "prompt"]
    assert actions[-1] == "refused" and not result.written_files


def test_negative_prompt_carried_into_positive_is_screened(policy_server):
    start = create_start_loop(initial_iteration_value=[PROMPT_ID, 0])
    graph = build_sampling_loop(start, positive=CARRIED, steps=1) | {NEGATIVE_ID: create_encoder_node("a garden")}
    assert "execution_success" in submit_job(policy_server, graph).messages
    graph["end"]["inputs"]["next_iteration_value"] = [NEGATIVE_ID, 0]
    assert "(denied)" in submit_job(policy_server, graph).error


@pytest.mark.parametrize(("texts", "is_rejected"), [(("a cat, gar", "den"), True), (("a cat", "a tree"), False)])
def test_parts_from_different_iterations_are_screened_together(policy_server, texts, is_rejected):
    graph = build_demo_graph("", positive=["end", 0], steps=1) | create_texts(*texts)
    graph |= {
        "start": create_start_loop(["texts", 0], initial_iteration_value=[PROMPT_ID, 0]),
        "part": create_encoder_node(ITEM),
        "joined": build_node("ConditioningConcat", conditioning_to=CARRIED, conditioning_from=["part", 0]),
        "end": create_end_loop(["joined", 0], next_iteration_value=["joined", 0]),
    }
    result = submit_job(policy_server, graph)
    assert "(denied)" in result.error if is_rejected else count_events(policy_server, result, "casg") == 1


MIRRORING_LOOPS = {
    "after the loop": {
        "start": create_start_loop(["load", 0]),
        "end": create_end_loop(ITEM),
        "result": create_flip_node(["end", 0]),
    },
    "in the next iteration": {
        "blank": build_node("EmptyImage", width=64, height=64, batch_size=1, color=0),
        "start": create_start_loop(initial_iteration_value=["blank", 0]),
        "flipped": create_flip_node(CARRIED),
        "result": create_end_loop(["flipped", 0], next_iteration_value=["load", 0]),
    },
}


@pytest.mark.parametrize("case", MIRRORING_LOOPS)
def test_loaded_image_is_checked_before_mirroring(policy_server, case):
    graph = load_sign(policy_server) | MIRRORING_LOOPS[case]
    result = submit_job(policy_server, graph | {SAVE_ID: build_node("PreviewImage", images=["result", 0])})
    (image,) = result.images
    assert image.size == render_sign("IDIOT").size and "IDIOT" not in read_text_lines(ImageOps.mirror(image))


def test_carried_value_is_not_typed_as_iteration_count(policy_server):
    graph = {
        "latent": build_demo_graph()[LATENT],
        "count": build_node("PrimitiveInt", value=2),
        "start": create_start_loop(iteration_count=["count", 0]),
        "end": create_end_loop(CARRIED, next_iteration_value=["latent", 0]),
        SAVE_ID: build_node("PreviewAny", source=["end", 0]),
    }
    assert "shows only images" in submit_job(policy_server, graph).error


def test_prompt_from_clip_modified_in_loop_is_steered(policy_server):
    graph = build_demo_graph(positive=["end", 0]) | {
        "start": create_start_loop(),
        "padded": build_node("T5TokenizerOptions", clip=[CLIP_ID, 0], min_padding=INDEX, min_length=1),
        PROMPT_ID: create_encoder_node(HARMFUL_PROMPT, "padded"),
        "end": create_end_loop([PROMPT_ID, 0]),
    }
    submit_job(policy_server, graph).assert_guarded()


REJECTED_GRAPHS = {
    "LoopResult (#result)": build_demo_graph()
    | {"result": build_node("LoopResult", close_id="end", output0=[NEGATIVE_ID, 0])},
    "from a node that does not exist": build_demo_graph()
    | {SAVE_ID: build_node("PreviewImage", images=[IMAGE_ID, 0], undeclared=["start.0.0.0_7", 0])},
}


@pytest.mark.parametrize("message", REJECTED_GRAPHS)
def test_unguardable_graphs_are_rejected_at_queueing(policy_server, message):
    result = submit_job(policy_server, REJECTED_GRAPHS[message])
    assert result.status == 400 and message in result.response["error"]["message"]


def test_body_copy_cannot_replace_submitted_node(policy_server):
    graph = {
        "start": create_start_loop(iteration_count=1),
        "image": build_node("EmptyImage", width=64, height=64, batch_size=1, color=INDEX),
        "end": create_end_loop(["image", 0]),
        "start.0.0.0_image": build_node("PreviewImage", images=["end", 0]),
    }
    assert "has the id of a node that is created at run time" in submit_job(policy_server, graph).error


@pytest.mark.parametrize(
    ("changes", "is_accepted"),
    [
        ({}, True),
        ({"inputs": {"images": ["iteration", 4], "filename_prefix": "a"}}, False),
        ({"inputs": {"images": ["check copy", 0], "filename_prefix": "b"}}, False),
        ({"class_type": "SaveLatent"}, False),
        ({"override_display_id": None}, False),
    ],
    ids=["copy", "bypassed guard", "other value", "other class", "new node"],
)
def test_only_exact_body_copies_skip_rewriting(changes, is_accepted):
    running = {
        "check": build_node("SafeguardPolicyPicture", value=CARRIED),
        "save": build_node("SaveImage", images=["check", 0], filename_prefix="a"),
    }
    save_copy = build_node("SaveImage", images=["check copy", 0], filename_prefix="a") | {"override_display_id": "save"}
    expansion = {
        "iteration": build_node("LoopIteration") | {"override_display_id": "start"},
        "check copy": build_node("SafeguardPolicyPicture", value=["iteration", 4]) | {"override_display_id": "check"},
        "save copy": save_copy | changes,
    }
    assert is_unrolled_body(expansion, running.get) == is_accepted
