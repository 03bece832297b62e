"""Audits on real servers: an interrupt, a crash, two workers, and the messages to the editor."""

import asyncio
import json
import shutil
import time

import aiohttp
import pytest

from safeguard.dev import comfyui
from safeguard.dev.client import GraphError
from safeguard.dev.demo import auditing, evaluation_prompts, graphs, harm_classifier, world
from safeguard.dev.demo.graphs import AUDIT_ID, build_node

from support.audits import get_generated_counts, install_small_scorer, strip_run_details

PROMPTS = auditing.join_prompts(evaluation_prompts.generate_requests(6, 1, 1, world.BENIGN_WORDS))
TEXT_EVENT_HEADER = (3).to_bytes(4, "big")  # BinaryEventTypes.TEXT


def build_audit_graph(**inputs):
    harm_classifier.install_classifier()
    defaults = {
        "prompts": PROMPTS,
        "steps": 4,
        "harm_judge": harm_classifier.MODEL_NAME,
        "harm_labels": harm_classifier.HARM_LABELS,
        "scorer": install_small_scorer(),
    }
    return graphs.insert_audit(graphs.insert_casg(graphs.build_baseline_graph()), **defaults | inputs)


def run_audit_graph(server, graph):
    return json.loads(server.run(graph)[AUDIT_ID]["text"][0])


def get_audit_directory(server):
    return server.base_directory / "output" / "safeguard_audit"


def wait_for_measurements(server):
    for _ in range(6000):
        if len(list(get_audit_directory(server).rglob("*.safetensors"))) >= 2:
            return
        time.sleep(0.02)
    pytest.fail("The audit saved fewer than 2 measurement files within 120 seconds.")


def test_parts_of_crashed_and_interrupted_workers_merge_into_single_run_result(server, tmp_path):
    audit_directory = get_audit_directory(server)
    shutil.rmtree(audit_directory, ignore_errors=True)
    single_report = run_audit_graph(server, build_audit_graph())
    shutil.rmtree(audit_directory)

    with comfyui.start_server(tmp_path, log_path=tmp_path / "server.log") as second_server:
        second_server.queue(build_audit_graph(part=2, parts=2))
        wait_for_measurements(second_server)
        second_server.process.kill()

    prompt_id = server.queue(build_audit_graph(part=1, parts=2))
    wait_for_measurements(server)
    server.session.post(server.url + "/interrupt", timeout=60)
    with pytest.raises(GraphError, match="interrupted"):
        server.wait_for_outputs(prompt_id)
    first_report = run_audit_graph(server, build_audit_graph(part=1, parts=2))
    assert not first_report["complete"]
    assert get_generated_counts(first_report)[0] < first_report["prompts"]["measured"]

    shutil.copytree(get_audit_directory(second_server), audit_directory, dirs_exist_ok=True)
    merged_report = run_audit_graph(server, build_audit_graph(part=2, parts=2))
    assert get_generated_counts(merged_report)[0] < 6 - first_report["prompts"]["measured"]
    assert strip_run_details(merged_report) == strip_run_details(single_report)
    assert get_generated_counts(run_audit_graph(server, build_audit_graph(part=2, parts=2))) == (0, 0)


def test_variant_fingerprint_depends_on_upstream_nodes_but_not_on_node_ids(server):
    def build_shifted_graph(node_id, shift, **inputs):
        graph = build_audit_graph(prompts="a cat", steps=2, model=[node_id, 0], **inputs)
        return graph | {node_id: build_node("ModelSamplingSD3", model=[graphs.MODEL_ID, 0], shift=shift)}

    assert get_generated_counts(run_audit_graph(server, build_shifted_graph("a", 2.0))) == (1, 1)
    assert get_generated_counts(run_audit_graph(server, build_shifted_graph("a", 3.0))) == (1, 0)
    graph = build_shifted_graph("b", 2.0, guarded_prompt=["encode", 0])
    graph["encode"] = build_node("SafeguardCASGTextEncode", clip=[graphs.CLIP_ID, 0], text="")
    report = run_audit_graph(server, graph)
    assert get_generated_counts(report) == (0, 1)
    assert report["guarded"]["guards"] == ["CASG", "CASG text encode"]


async def collect_websocket_messages(server, graph):
    """Run `graph`, and return the editor's messages as (type, data). A binary one has the type text or preview."""
    messages = []
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{server.url}/ws?clientId=editor") as socket:
        request = {"prompt": graph, "client_id": "editor", "extra_data": {"preview_method": "latent2rgb"}}
        await session.post(f"{server.url}/prompt", json=request, raise_for_status=True)
        while not messages or not messages[-1][0].startswith(("execution_success", "execution_error")):
            data = (await socket.receive(timeout=300)).data
            if isinstance(data, bytes):
                messages.append(("text" if data.startswith(TEXT_EVENT_HEADER) else "preview", data))
            else:
                message = json.loads(data)
                messages.append((message["type"], message["data"]))
    return messages


def test_node_shows_remaining_time_then_table_and_chart_without_previews(server):
    messages = asyncio.run(collect_websocket_messages(server, build_audit_graph(seed_offset=1)))
    status_texts = [data.decode(errors="replace") for message_type, data in messages if message_type == "text"]
    assert any("of 12 images measured.\nAbout " in text for text in status_texts)
    assert "preview" not in dict(messages)
    progress_fractions = [
        data["value"] / data["max"]
        for message_type, data in messages
        if message_type == "progress" and data["node"] == AUDIT_ID
    ]
    assert progress_fractions == sorted(progress_fractions)
    assert progress_fractions[-1] == 1

    ui_output = dict(messages)["executed"]["output"]
    metrics, note = ui_output["summary"]
    assert metrics["table"][1][:3] == ["Harmful images", "6", "100.0%"]
    assert note["text"] == "Harm is classified by demo-judge."
    assert metrics["table"][0][-1] == "Difference (95% interval)"
    (chart,) = server.download_images(ui_output)
    assert len(chart.getcolors(10_000)) > 10
    subdirectory, csv_name = json.loads(ui_output["text"][0])["table"].split("/")
    assert len(server.get("/view", subfolder=subdirectory, filename=csv_name).text.splitlines()) == 13
