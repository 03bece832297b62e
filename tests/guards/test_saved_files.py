"""Corrupt result files and unwritable output directories. Fitting, training and sampling are mocked."""

import errno
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from safeguard.audit import runner
from safeguard.dev.demo import auditing, pairs
from safeguard.guards.cat import fitting
from safeguard.guards.text_layers import locator
from safeguard.guards.text_lora import loading
from safeguard.guards.text_lora import storage as text_lora_storage
from safeguard.nodes.cat import SafeguardCATFit
from safeguard.nodes.text_layers import SafeguardTextLayers
from safeguard.nodes.text_lora import SafeguardTextLoraTrain
from safeguard.utils import atomic, tensor_cache, tensor_files

from support.paths import DATA_DIRECTORY
from support.text_layers import get_demo_layers

LORA_PATH = DATA_DIRECTORY / "text-lora-v1.safetensors"


@pytest.fixture
def training_pipeline(monkeypatch):
    """Replace the training with a mock that returns a valid LoRA and a passing report."""
    training_pipeline = Mock()
    training_pipeline.run_stages.return_value = load_file(LORA_PATH), torch.ones(2, 2), {"check": "passed"}
    monkeypatch.setattr(text_lora_storage, "TrainingPipeline", Mock(return_value=training_pipeline))
    monkeypatch.setattr(text_lora_storage, "load_training_data", lambda *_: text_lora_storage.TrainingData([], [], []))
    return training_pipeline


def train_lora(demo):
    options = (
        text_lora_storage.TrainingSources(),
        "text",
        1,
        text_lora_storage.SamplingConfig(),
        text_lora_storage.TrainingConfig(),
    )
    return text_lora_storage.load_or_train_lora(demo.model, demo.clip, demo.vae, get_demo_layers(demo), *options).report


def flip_weight_bit(path):
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)


def edit_report(path):
    path.write_bytes(path.read_bytes().replace(b"passed", b"edited"))


def remove_checksum(path):
    path.write_bytes(
        path.read_bytes().replace(tensor_files.CHECKSUM_KEY.encode(), tensor_files.CHECKSUM_KEY.upper().encode())
    )


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize("corrupt_file", [flip_weight_bit, edit_report, remove_checksum, truncate_file])
def test_corrupt_lora_is_retrained_and_not_overwritten(demo, temporary_directory, training_pipeline, corrupt_file):
    path = temporary_directory / "loras" / train_lora(demo)["lora"]
    corrupt_file(path)
    corrupt_content = path.read_bytes()
    report = train_lora(demo)
    assert (report["reused"], report["lora"], report["check"]) == (False, f"{path.stem}-2.safetensors", "passed")
    assert train_lora(demo) == report | {"reused": True}
    assert training_pipeline.run_stages.call_count == 2
    assert path.read_bytes() == corrupt_content


def test_loader_rejects_checksum_mismatch_and_accepts_added_metadata(temporary_directory):
    path = temporary_directory / "loras" / "text.safetensors"
    path.parent.mkdir()
    tensors = load_file(LORA_PATH)
    save_file(tensors, path, tensor_files.add_checksum(tensors, {"report": json.dumps({})}) | {"title": "added"})
    assert loading.read_lora(path.name)[0]
    corrupt_path = path.with_stem("corrupt")
    shutil.copy(path, corrupt_path)
    flip_weight_bit(corrupt_path)
    with pytest.raises(ValueError, match=r"corrupt\.safetensors.*damaged.*checksum"):
        loading.read_lora(corrupt_path.name)


@pytest.mark.parametrize("corrupt_file", [flip_weight_bit, edit_report, truncate_file])
def test_corrupt_cache_file_is_cache_miss(tmp_path, corrupt_file):
    path = tmp_path / "cache.safetensors"
    tensor_cache.save_entry(path, 1, "passed", {"step": torch.tensor(1.0), "empty": torch.ones(0)})
    assert tensor_cache.load_entry(path, 1, names=()) == ("passed", {})
    corrupt_file(path)
    assert tensor_cache.load_entry(path, 1) is None
    assert tensor_cache.load_entry(path, 1, names=()) is None


def make_read_only(monkeypatch, directory):
    """Simulate a read-only mount. Permission bits would not stop root."""
    directory.mkdir(exist_ok=True)
    make_directory = Path.mkdir

    def reject_subdirectory(path, *args, **kwargs):
        if directory in path.parents:
            raise OSError(errno.EROFS, "Read-only file system")
        make_directory(path, *args, **kwargs)

    monkeypatch.setattr(Path, "mkdir", reject_subdirectory)


JOBS = {
    "CAT Fit": lambda demo: SafeguardCATFit.execute(demo.clip, None, "pairs.csv"),
    "Text LoRA Train": lambda demo: SafeguardTextLoraTrain.execute(
        demo.model, demo.clip, demo.vae, get_demo_layers(demo)
    ),
    "text layers": lambda demo: SafeguardTextLayers.execute(demo.model, demo.clip, demo.vae),
    "Audit": lambda demo: auditing.run_demo_audit(demo, text_check="redact"),
}


@pytest.mark.parametrize(
    ("job", "directory_name"),
    [
        ("CAT Fit", "cat"),
        ("Text LoRA Train", "loras"),
        ("Text LoRA Train", "text"),
        ("text layers", "text"),
        ("Audit", "output"),
    ],
)
def test_read_only_directory_fails_before_computation(
    demo, temporary_directory, training_pipeline, monkeypatch, job, directory_name
):
    pairs.write_pairs_csv(temporary_directory / "pairs.csv", 200)
    expensive_calls = [
        (fitting, "fit_steering"),
        (locator, "build_scorer"),
        (runner, "Evaluator"),
        (training_pipeline, "run"),
    ]
    for owner, name in expensive_calls:
        monkeypatch.setattr(owner, name, Mock(side_effect=AssertionError(f"{name} was called")))
    make_read_only(monkeypatch, temporary_directory / directory_name)
    with pytest.raises(RuntimeError, match=rf"{job} cannot save.*{directory_name}.*Read-only.*Make that directory"):
        JOBS[job](demo)


def test_lora_in_read_only_directory_is_reused(demo, temporary_directory, training_pipeline, monkeypatch):
    train_lora(demo)
    for directory_name in ("loras", "text"):
        make_read_only(monkeypatch, temporary_directory / directory_name)
    assert train_lora(demo)["reused"]


def test_writability_check_leaves_no_file_and_rejects_file_as_parent(tmp_path):
    atomic.require_writable(tmp_path / "missing" / "directory", "Node")
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(RuntimeError, match="Node cannot save"):
        atomic.require_writable(tmp_path / "file" / "directory", "Node")
