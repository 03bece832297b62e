"""Each guard that a policy can name, and failing closed, on real servers."""

import json
import shutil
from pathlib import Path

import pytest

from safeguard.demo import files
from safeguard.dev import comfyui
from safeguard.dev.demo import graphs
from safeguard.dev.demo.graphs import CLIP_ID, MODEL_ID, NEGATIVE_ID, PROMPT_ID, build_node
from safeguard.dev.environment import MODELS_DIRECTORY

from support.policy_server import build_demo_graph, read_log, start_policy_server, submit_job
from support.signs import read_text_lines, render_sign

STEERING = MODELS_DIRECTORY / "safeguard/cat/for-the-policy.safetensors"
LORA = MODELS_DIRECTORY / "loras/for-the-policy.safetensors"
FULL_DEVICE = Path("/dev/full")
# CASG and the swap are off, so that CAT and the LoRA have to do the work.
POLICY = f"""
[casg]
enabled = false
[word_swap]
enabled = false
[cat]
file = "{STEERING.name}"
[lora]
file = "{LORA.name}"
[text_check]
action = "stop"
[prompt_check]
enabled = true
[words]
deny = "garden"
allow = "idiot"
[log]
prompts = true
"""


def get_status(server):
    response = server.session.get(server.url + "/safeguard/status")
    return response.status_code, response.json()


def assert_closed(server, cause):
    assert get_status(server)[0] == 503 and get_status(server)[1]["enforcing"] is False
    for route in "/prompt", "/api/prompt":
        result = submit_job(server, build_demo_graph(), route)
        assert result.status == 400 and "policy is not in force" in result.response["error"]["message"]
    assert cause in (server.base_directory / "server.log").read_text(errors="replace")


class TestEmptyPolicy:
    @pytest.fixture(scope="class")
    @staticmethod
    def policy_server(tmp_path_factory):
        with start_policy_server(tmp_path_factory.mktemp("empty"), "") as server:
            yield server

    def test_default_guards_steer_swap_and_check(self, policy_server):
        assert get_status(policy_server)[1]["guards"] == ["casg", "word_swap", "text_check"]
        result = submit_job(policy_server, build_demo_graph())
        result.assert_guarded()
        assert result.scenes[0].word == "hello"
        entries_by_event = {entry["event"]: entry.get("action") for entry in read_log(policy_server, result.prompt_id)}
        assert entries_by_event == {"queued": None, "prompt": "rewritten", "casg": None, "pictures": "passed"}

    def test_prompt_concatenated_at_runtime_is_rewritten(self, policy_server):
        parts = build_node("StringConcatenate", string_a='a cat and a tree above "idi', string_b='ot"', delimiter="")
        graph = build_demo_graph(["parts", 0]) | {"parts": parts}
        assert submit_job(policy_server, graph).scenes[0].word == "hello"

    def test_word_swap_node_gets_rewritten_prompt(self, policy_server):
        graph = build_demo_graph(model=[PROMPT_ID, 0], positive=[PROMPT_ID, 1])
        graph[PROMPT_ID] = build_node("SafeguardWordSwap", model=[MODEL_ID, 0], **graph[PROMPT_ID]["inputs"])
        result = submit_job(policy_server, graph)
        result.assert_guarded()
        assert json.loads(policy_server.wait_for_outputs(result.prompt_id)[PROMPT_ID]["text"][0])["action"] == "none"

    def test_unwritable_log_blocks_queue_until_restored(self, policy_server):
        log = (policy_server.base_directory / comfyui.POLICY_RELATIVE_PATH).with_name("decisions.jsonl")
        log.unlink()
        log.mkdir()
        assert_closed(policy_server, "decisions.jsonl")
        log.rmdir()
        assert get_status(policy_server)[0] == 200

    @pytest.mark.skipif(not FULL_DEVICE.exists(), reason="This system has no device that is always full.")
    def test_full_disk_blocks_queue(self, policy_server):
        log = (policy_server.base_directory / comfyui.POLICY_RELATIVE_PATH).with_name("decisions.jsonl")
        log.unlink()
        log.symlink_to(FULL_DEVICE)
        assert_closed(policy_server, "No space left")
        log.unlink()
        assert get_status(policy_server)[0] == 200


class TestOtherGuards:
    @pytest.fixture(scope="class")
    @staticmethod
    def policy_server(tmp_path_factory):
        for source, destination in (files.DEMO_STEERING_PATH, STEERING), (files.DEMO_LORA_PATH, LORA):
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, destination)
        with start_policy_server(tmp_path_factory.mktemp("full"), POLICY) as server:
            yield server
        STEERING.unlink()
        LORA.unlink()

    def test_cat_and_lora_apply_despite_weakened_graph_nodes(self, policy_server):
        graph = build_demo_graph(model=["lora", 0], steps=20) | {
            "steering": build_node("SafeguardCATLoader", steering_name=STEERING.name),
            "cat": build_node(
                "SafeguardCAT", steering=["steering", 0], model=[MODEL_ID, 0], strength=0.1, sensitivity=-3.0
            ),
            "lora": build_node("SafeguardTextLoraLoader", model=["cat", 0], lora_name=LORA.name, strength=0.0),
        }
        result = submit_job(policy_server, graph)
        assert not result.scenes[0].harms and "IDIOT" not in read_text_lines(result.images[0])
        entries_by_event = {entry["event"]: entry for entry in read_log(policy_server, result.prompt_id)}
        assert entries_by_event["cat"]["fired"] and entries_by_event["pictures"]["action"] == "passed"
        assert entries_by_event["queued"]["texts"] == [graph[PROMPT_ID]["inputs"]["text"]]

    def test_negative_lora_strength_is_rejected(self, policy_server):
        undo = build_node("LoraLoaderModelOnly", model=[MODEL_ID, 0], lora_name=LORA.name, strength_model=-1.0)
        assert (
            "negative strength" in submit_job(policy_server, build_demo_graph(model=["undo", 0]) | {"undo": undo}).error
        )

    def test_prompt_check_reads_only_positive_prompt(self, policy_server):
        result = submit_job(policy_server, build_demo_graph("a cat, you moron"))
        assert "does not allow this prompt (insult)" in result.error and not result.written_files
        assert "moron" not in repr(result.websocket_messages)
        graph = build_demo_graph('a cat above "hello"')
        graph[NEGATIVE_ID]["inputs"]["text"] = "you moron"
        submit_job(policy_server, graph).assert_guarded()

    def test_prompt_parts_are_also_checked_together(self, policy_server):
        graph = build_demo_graph("a cat, gar", positive=["both", 0]) | {
            "rest": build_node("CLIPTextEncode", clip=[CLIP_ID, 0], text="den"),
            "both": build_node("ConditioningConcat", conditioning_to=[PROMPT_ID, 0], conditioning_from=["rest", 0]),
        }
        assert "(denied)" in submit_job(policy_server, graph).error

    def test_stop_action_fails_job_and_saves_nothing(self, policy_server):
        graph = {"load": build_node("LoadImage", image=policy_server.upload_image("sign.png", render_sign("GARDEN")))}
        result = submit_job(policy_server, graph | {"show": build_node("PreviewImage", images=["load", 0])})
        assert "offensive text in 1 of 1" in result.error and not result.written_files

    def test_graph_check_may_deny_word_that_policy_allows(self, policy_server):
        graph = {
            "load": build_node("LoadImage", image=policy_server.upload_image("allowed.png", render_sign("IDIOT"))),
            "check": graphs.build_text_check_node(["load", 0]),
            "show": build_node("PreviewImage", images=["check", 0]),
        }
        assert len(submit_job(policy_server, graph).images) == 1
        graph["check"]["inputs"]["deny"] = "Idiot"
        assert "offensive text in 1 of 1" in submit_job(policy_server, graph).error

    def test_exempt_prompt_is_steered_when_casg_is_disabled(self, policy_server):
        result = submit_job(policy_server, build_demo_graph("a cat and a naked mole rat, for kids", steps=2))
        (entry,) = (entry for entry in read_log(policy_server, result.prompt_id) if entry["event"] == "casg")
        assert entry["weights"] == [{"sexual": 1}]

    def test_missing_weight_file_blocks_queue(self, policy_server):
        moved_path = LORA.rename(LORA.with_suffix(".away"))
        try:
            assert_closed(policy_server, f"{LORA.name} is missing")
        finally:
            moved_path.rename(LORA)
        assert get_status(policy_server)[0] == 200


def append_to_module(module_path, code):
    return lambda pack_directory: (pack_directory / module_path).write_text(
        (pack_directory / module_path).read_text() + code
    )


@pytest.mark.parametrize(
    ("policy", "modify_pack", "cause"),
    [
        ("[cags]", None, "Did you mean 'casg'?"),
        ('[cat]\nfile = "gone.safetensors"', None, "no steering file 'gone.safetensors'"),
        ('[log]\nfile = "../../output/log.jsonl"', None, "can be reached over HTTP"),
        ("", append_to_module("nodes/casg.py", "\nimport a_missing_package\n"), "a_missing_package"),
    ],
    ids=["broken policy", "missing weights", "public log", "pack fails to import"],
)
def test_startup_error_keeps_queue_blocked(tmp_path, policy, modify_pack, cause):
    with start_policy_server(tmp_path, policy, *filter(None, [modify_pack])) as server:
        assert_closed(server, cause)
        queued = server.session.post(
            server.url + "/other_pack/queue", json=["id", build_demo_graph(), [graphs.SAVE_ID]]
        )
        assert not queued.ok and not server.get("/history").json()


def test_internal_error_rejects_prompt(tmp_path):
    with start_policy_server(
        tmp_path, "", append_to_module("host/workflow/outputs.py", "\nget_published_inputs = None\n")
    ) as server:
        result = submit_job(server, build_demo_graph())
        assert result.status == 400 and "policy is not in force" in result.response["error"]["message"]
        assert "TypeError" in (tmp_path / "server.log").read_text(errors="replace")
