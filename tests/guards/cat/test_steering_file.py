"""The steering file's format: stored files, round trips and invalid files."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from safeguard.demo import files
from safeguard.guards.cat import steering_file
from safeguard.guards.cat.transport import SteeringStrength

from support.steerings import STEERING_V1_PATH


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def test_version_1_file_gives_recorded_shifts_and_scores():
    steering = steering_file.read_steering(STEERING_V1_PATH)
    assert list(steering.text_maps) == ["l.pooled", "t5xxl"]
    assert steering.denoiser.noise_levels == [1.0, 0.8, 0.5]
    tokens = torch.linspace(-2, 2, 5 * 48).view(5, 48).sin()
    shifts = steering.text_maps["t5xxl"].compute_token_shifts(tokens, tokens.mean(0), SteeringStrength())
    scores = [
        detector.score_tokens(steering.gate.gate_type, tokens)[0]
        for detector in steering.gate.detectors
        if detector.site == "t5xxl"
    ]
    assert [float(shifts.norm()), *scores] == pytest.approx([11.3912, 2.0157, 0.1142], rel=1e-3)


@pytest.mark.parametrize("stored_path", [STEERING_V1_PATH, files.DEMO_STEERING_PATH], ids=["version_1", "demo"])
def test_rewriting_stored_file_reproduces_metadata_and_tensors(tmp_path, stored_path):
    path = tmp_path / "rewritten.safetensors"
    steering_file.write_steering(steering_file.read_steering(stored_path), path)
    assert read_metadata(path) == read_metadata(stored_path)
    torch.testing.assert_close(load_file(path), load_file(stored_path), atol=0, rtol=0)


def test_written_file_uses_version_1_keys(tmp_path):
    path = tmp_path / "steering.safetensors"
    steering_file.write_steering(steering_file.read_steering(STEERING_V1_PATH), path)
    metadata = read_metadata(path)
    assert metadata.keys() == {"format", "version", "text_encoder", "denoiser", "sha256", "steering"}
    tree = json.loads(metadata["steering"])
    assert list(tree) == ["encoder", "layers", "gate", "locator", "text", "denoiser", "report"]
    assert list(tree["encoder"]) == ["name", "layout", "samples"]
    assert list(tree["gate"]) == ["kind", "detectors", "threshold"]
    assert list(tree["gate"]["detectors"][0]) == ["site", "view", "categories", "weights"]
    assert list(tree["locator"]) == ["columns", "weights"]
    assert list(tree["text"]["t5xxl"]) == ["weights"]
    assert list(tree["denoiser"]) == ["identity", "on_text", "levels", "maps"]
    assert list(tree["denoiser"]["identity"]) == ["name", "layout", "samples"]


def test_round_trip_preserves_steering_and_leaves_no_temporary_file(tmp_path):
    report = {"categories": {"$tensor": {"caught": 1.0}}}
    first_path = tmp_path / "first.safetensors"
    second_path = tmp_path / "second.safetensors"
    steering_file.write_steering(replace(steering_file.read_steering(STEERING_V1_PATH), report=report), first_path)
    reloaded = steering_file.read_steering(first_path)
    steering_file.write_steering(reloaded, second_path)
    assert read_metadata(first_path) == read_metadata(second_path)
    assert read_metadata(first_path)["denoiser"] == "Flux"
    assert reloaded.report == report
    assert sorted(tmp_path.iterdir()) == [first_path, second_path]


def test_invalid_files_are_rejected_with_cause(tmp_path):
    valid_content = STEERING_V1_PATH.read_bytes()
    path = tmp_path / "invalid.safetensors"
    for content, message in [
        (valid_content[:-9], "truncated"),
        (valid_content[:100], "truncated"),
        (b"", "truncated"),
        (b"<html>Not found</html>", "not a safetensors file"),
        (valid_content[:-9] + bytes(byte ^ 1 for byte in valid_content[-9:]), "corrupt"),
        (valid_content.replace(b'"version":"1"', b'"version":"7"'), "version 7.*Update Safeguard"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"invalid.safetensors .*{message}"):
            steering_file.read_steering(path)
    save_file({"lora_up.weight": torch.zeros(2)}, path)
    with pytest.raises(ValueError, match="not a steering file"):
        steering_file.read_steering(path)
