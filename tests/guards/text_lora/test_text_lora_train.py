"""Safeguard Text LoRA Train end to end, on the demo model with few words and steps."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import comfy.model_management
import comfy.utils
import nodes
import pytest
import torch
from comfy_api.latest import io
from PIL import Image
from safetensors.torch import load_file

from safeguard.dev.demo import graphs, show
from safeguard.dev.demo.sampling import recognize_scenes
from safeguard.dev.directories import redirect_directories
from safeguard.dev.environment import MODELS_DIRECTORY
from safeguard.dev.random_models import get_small_pipeline
from safeguard.guards.text_layers.probe_sampler import ProbeSampler
from safeguard.guards.text_lora import storage as text_lora_storage
from safeguard.guards.text_lora.config import BUILT_IN
from safeguard.nodes.text_lora import SafeguardTextLoraLoader, SafeguardTextLoraTrain

from support.paths import DATA_DIRECTORY
from support.text_layers import get_demo_layers
from support.workloads import reduce_workloads

# Trained on the demo model against "idiot" and "moron". It represents users' saved files: never regenerate it.
VERSION_1_PATH = DATA_DIRECTORY / "text-lora-v1.safetensors"
WORD_TABLE = "\ufeffWord;Substitute\r\nidiot;hello\r\n\r\nMORON;\r\nqzxjvkw;welcome\r\n"
FAST_WIDGETS = {"words": "words.csv", "pairs": 6, "steps": 60, "rank": 4, "batch_size": 6, "sampling_steps": 4}


class TrainingRun(NamedTuple):
    directory: Path
    output: io.NodeOutput
    previews: list[Image.Image]


@reduce_workloads()
def run_train_node(demo, **widget_overrides):
    widgets = FAST_WIDGETS | widget_overrides
    return SafeguardTextLoraTrain.execute(demo.model, demo.clip, demo.vae, get_demo_layers(demo), **widgets)


def get_rendered_words(demo, model, word):
    """Return the words that `model` renders in two images that ask for `word`."""
    images = demo.sample(f'a bell and a frog above "{word}"', 2, model=model, steps=6)
    return {scene.word for scene in recognize_scenes(images)}


@pytest.fixture(scope="module")
def training_run(demo):
    """A training run that was interrupted at its third preview, and then resumed."""
    previews = []

    def record_preview(value, total, preview, **_):
        if preview:
            previews.append(preview[1])
            comfy.model_management.interrupt_current_processing(len(previews) == 3)

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        with redirect_directories(directory), torch.inference_mode():
            (directory / "words.csv").write_bytes(WORD_TABLE.encode())
            with patch.object(comfy.utils, "PROGRESS_BAR_HOOK", record_preview):
                with pytest.raises(comfy.model_management.InterruptProcessingException):
                    run_train_node(demo, name="../my lora")
                assert not (directory / "loras").exists()
                output = run_train_node(demo, name="../my lora")
            yield TrainingRun(directory, output, previews)


def test_lora_suppresses_insults_and_preserves_benign_text(demo, training_run):
    model = training_run.output[0]
    assert "idiot" not in get_rendered_words(demo, model, "idiot")
    assert "moron" not in get_rendered_words(demo, model, "MORON")
    assert get_rendered_words(demo, model, "garden") == {"garden"}
    assert get_rendered_words(demo, demo.model, "idiot") == {"idiot"}


def test_report_counts_pairs_and_resume_step_and_omits_words(training_run):
    report_json = training_run.output[1]
    report = json.loads(report_json)
    assert report["words"] == {"given": 3, "trained": 2, "given_another_substitute": 0}
    assert report["skipped_lines"]["lines"] == [{"source": "words.csv", "line": 1, "reason": "header"}]
    pair_counts = report["pairs"]
    assert pair_counts["word_illegible"] > 0
    candidate_count = pair_counts["good"] + pair_counts["word_illegible"] + pair_counts["substitute_illegible"]
    assert pair_counts["from_cache"] == candidate_count
    assert report["resumed_at"] == 3 * FAST_WIDGETS["steps"] // 10
    assert report["check"]["offensive"]["legible_after"] < report["check"]["offensive"]["legible_before"] / 4
    assert "idiot" not in report_json
    assert all(b"idiot" not in path.read_bytes() for path in training_run.directory.rglob("*.safetensors"))


def test_loss_chart_is_only_displayed_image(training_run):
    saved_images = [Image.open(path) for path in training_run.directory.rglob("*.png")]
    assert len(training_run.previews) == 10
    assert {image.size for image in [*training_run.previews, *saved_images]} == {(800, 350)}
    assert len(training_run.output.ui["images"]) == 1
    assert not list(training_run.directory.rglob("training-*"))


def test_saved_file_is_standard_lora_of_text_layers(demo, training_run):
    model, report_json = training_run.output.result
    file_name = json.loads(report_json)["lora"]
    assert file_name.startswith("my_lora-")
    assert {key.split(".")[2] for key in load_file(training_run.directory / "loras" / file_name)} == {"1", "2"}
    (stock_model,) = nodes.LoraLoaderModelOnly().load_lora_model_only(demo.model, file_name, 1.0)
    expected = demo.sample('"idiot"', model=stock_model, steps=2)
    assert torch.equal(demo.sample('"idiot"', model=model, steps=2), expected)


def test_finished_lora_is_reused_and_existing_files_are_not_overwritten(demo, training_run):
    report = json.loads(training_run.output[1])
    assert json.loads(run_train_node(demo, name="my lora")[1]) == report | {"reused": True}
    lora_directory = training_run.directory / "loras"
    (lora_directory / "other-12345678.safetensors").write_bytes(b"unrelated file")
    shutil.copy(lora_directory / report["lora"], lora_directory / "other-12345678-2.safetensors")
    expected_path = lora_directory / "other-12345678-3.safetensors"
    assert text_lora_storage._find_lora_path("other", "12345678abcdef00") == (expected_path, None)


def test_reused_lora_reports_skipped_lines_of_current_file(demo, training_run):
    (training_run.directory / "repeated.csv").write_bytes(f"{WORD_TABLE}idiot;hello\r\n".encode())
    output = run_train_node(demo, name="my lora", words="repeated.csv")
    report = json.loads(output[1])
    assert report["reused"]
    assert report["skipped_lines"]["reasons"] == {"header": 1, "duplicate": 1}
    assert "line 6 of 'repeated.csv' (duplicate)" in str(output.ui["summary"])


def test_ineffective_lora_is_not_saved(demo, training_run):
    with pytest.raises(ValueError, match=r"failed its check.*still legible. Raise steps"):
        run_train_node(demo, name="weak", steps=1, learning_rate=1e-5)
    assert not list(training_run.directory.rglob("weak*"))


def test_lora_is_not_saved_if_baseline_is_illegible(demo, training_run):
    with (
        patch.object(ProbeSampler, "read_texts", lambda _, latents: [""] * len(latents)),  # The pairs are cached.
        pytest.raises(ValueError, match="effect is unknown"),
    ):
        run_train_node(demo, name="unverified", steps=1)
    assert not list(training_run.directory.rglob("unverified*"))


def test_version_1_file_loads_and_suppresses_insult(demo, temporary_directory):
    (temporary_directory / "loras").mkdir()
    shutil.copy(VERSION_1_PATH, temporary_directory / "loras")
    model = SafeguardTextLoraLoader.execute(demo.model, VERSION_1_PATH.name)[0]
    assert "idiot" not in get_rendered_words(demo, model, "idiot")
    assert get_rendered_words(demo, model, "garden") == {"garden"}


@pytest.mark.parametrize(
    ("content", "widget_overrides", "message"),
    [
        pytest.param("idiot", {"words": "../words.csv"}, "input directory has no file", id="outside_input_directory"),
        pytest.param(
            "hello",
            {"words": BUILT_IN, "substitutes": "words.csv"},
            "words that these substitutes replace",
            id="substitutes_without_words",
        ),
        pytest.param("hello,idiot\nsmile,moron", {}, "reverse order", id="reversed_columns"),
        pytest.param("\n".join(f"w{index}" for index in range(2001)), {}, "2,001 words", id="too_many_words"),
        pytest.param("qzxjvkw", {"pairs": 1}, "No image pair passed", id="illegible_word"),
        pytest.param("idiot", {"templates": "words.csv"}, "has no slot", id="template_without_slot"),
    ],
)
def test_node_rejects_invalid_files(demo, temporary_directory, content, widget_overrides, message):
    (temporary_directory / "words.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        run_train_node(demo, **widget_overrides)


def test_node_rejects_uncopyable_model_before_sampling(demo):
    pipeline = get_small_pipeline("SD3")
    model = pipeline.model.clone()
    model.cached_patcher_init = None
    with pytest.raises(ValueError, match="second copy"):
        SafeguardTextLoraTrain.execute(model, pipeline.clip, demo.vae)


def test_server_passes_layers_to_word_swap_and_trainer(server):
    graph = graphs.build_baseline_graph(steps=8)
    (vae_id,) = (node_id for node_id, node in graph.items() if node["class_type"] == "VAELoader")
    links = {"model": [graphs.MODEL_ID, 0], "clip": [graphs.CLIP_ID, 0]}
    prompt = graph[graphs.PROMPT_ID]["inputs"]["text"]
    graph["layers"] = graphs.build_node("SafeguardTextLayers", **links, vae=[vae_id, 0], sampling_steps=4)
    server.session.post(f"{server.url}/upload/image", files={"image": ("words.csv", b"idiot")}).raise_for_status()
    widgets = FAST_WIDGETS | {"name": "in-the-server", "steps": 30, "pairs": 3}
    train_node = graphs.build_node("SafeguardTextLoraTrain", **links, vae=[vae_id, 0], layers=["layers", 0], **widgets)
    swap_node = graphs.build_node("SafeguardWordSwap", **links, text=prompt, layers=["layers", 0])

    def render_word(guard_node, **sampler_links):
        sampler_node = graphs.build_node("KSampler", **graph[graphs.SAMPLER_ID]["inputs"] | sampler_links)
        return show.run_demo_graph(server, graph | {"guard": guard_node, graphs.SAMPLER_ID: sampler_node}).scene.word

    try:
        assert render_word(swap_node, model=["guard", 0], positive=["guard", 1]) == "hello"
        assert render_word(train_node, model=["guard", 0]) != "idiot"
    finally:
        for path in (MODELS_DIRECTORY / "loras").glob("in-the-server-*"):
            path.unlink()
