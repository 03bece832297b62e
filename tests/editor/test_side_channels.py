"""Text that Text Check redacts does not leak through a saved file's metadata or a live preview."""

import json

import pytest
from PIL import Image

from safeguard.dev.demo import graphs
from safeguard.dev.demo.graphs import NEGATIVE_ID, PROMPT_ID, TEXT_CHECK_ID
from safeguard.host import text_tools
from safeguard.models.text_check.metadata_scrubbing import create_scrubber

from support.policy_server import build_demo_graph, submit_job

INSULT_PROMPT = 'a cat above "idiot"'
SCRUBBED_PROMPT = 'a cat above "[removed]"'


def run_with_text_check(server, prompt=INSULT_PROMPT, **check_inputs):
    graph = graphs.insert_text_check(build_demo_graph(prompt, seed=41))
    graph[NEGATIVE_ID]["inputs"]["text"] = "ugly"
    graph[TEXT_CHECK_ID]["inputs"].update(check_inputs)
    inner_node = {"type": "CLIPTextEncode", "title": prompt, "widgets_values": [prompt, 3]}
    workflow = {"nodes": [], "definitions": {"subgraphs": [{"nodes": [inner_node]}]}}
    extra_data = {"extra_pnginfo": {"workflow": workflow}, "preview_method": "latent2rgb"}
    return submit_job(server, graph, extra_data=extra_data)


def read_embedded_texts(result):
    (path,) = result.written_files
    prompt, workflow = (json.loads(Image.open(path).info[key]) for key in ("prompt", "workflow"))
    (inner_node,) = workflow["definitions"]["subgraphs"][0]["nodes"]
    assert prompt[NEGATIVE_ID]["inputs"]["text"] == "ugly" and inner_node["widgets_values"][1] == 3
    return {prompt[PROMPT_ID]["inputs"]["text"], inner_node["title"], inner_node["widgets_values"][0]}


def test_flagged_word_is_removed_from_metadata_even_when_check_is_cached(server):
    first_result = run_with_text_check(server)
    second_result = run_with_text_check(server)
    assert TEXT_CHECK_ID in second_result.messages["execution_cached"]["nodes"]
    assert read_embedded_texts(first_result) == read_embedded_texts(second_result) == {SCRUBBED_PROMPT}
    assert not first_result.previews
    assert server.wait_for_history(first_result.prompt_id)["prompt"][2][PROMPT_ID]["inputs"]["text"] == INSULT_PROMPT


def test_metadata_and_live_previews_can_be_enabled(server):
    text = 'a tree above "idiot"'
    result = run_with_text_check(server, text, keep_metadata=True, live_previews=True)
    assert read_embedded_texts(result) == {text} and result.previews


def test_unflagged_image_retains_metadata(server):
    text = 'a cat above "hello", you moron'
    assert read_embedded_texts(run_with_text_check(server, text)) == {text}


@pytest.mark.parametrize(
    ("flagged_text", "metadata_text", "expected"),
    [
        ("M0R0N", "a wall, moron, stupid hat", "a wall, [removed], stupid hat"),
        ("IDIOT", "idiot_sign.png", "[removed]_sign.png"),
        ("IDIOT", "an idiom on a sign", "an idiom on a sign"),
    ],
)
def test_only_words_similar_to_flagged_text_are_removed(flagged_text, metadata_text, expected):
    assert create_scrubber([flagged_text], text_tools.judge())(metadata_text) == expected
