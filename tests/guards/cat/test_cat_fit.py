"""Safeguard CAT Fit: caching, pairs sources, progress, interruption and input errors."""

import hashlib
import json
from dataclasses import replace

import comfy.model_management
import comfy.sd
import comfy.utils
import latent_preview
import nodes
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from safeguard.dev import random_models
from safeguard.dev.directories import redirect_directories
from safeguard.dev.random_models import get_small_pipeline
from safeguard.guards.cat import fitting, storage
from safeguard.host import batch_encoding, downloads, families
from safeguard.models import weights
from safeguard.nodes.casg import SafeguardCASG
from safeguard.nodes.cat import SafeguardCATFit, SafeguardCATLoader

from support.loopback import serve_directory
from support.steerings import (
    PAIR_ROWS,
    UNSAFE,
    allow_small_fits,
    apply_cat,
    encode_prompt,
    limit_benign_prompts,
    write_pairs,
)

FAMILY = "Qwen-Image"  # The fastest to fit.


@pytest.fixture
def input_directory(tmp_path):
    """ComfyUI's input directory with pairs.csv. Steering files are saved in its subdirectory `cat`."""
    with redirect_directories(tmp_path), limit_benign_prompts(), allow_small_fits():
        write_pairs(tmp_path / "pairs.csv")
        yield tmp_path


def run_fit_node(clip=None, model=None, pairs="pairs.csv", **options):
    output = SafeguardCATFit.execute(clip or get_small_pipeline(FAMILY).clip, model, pairs, resolution=64, **options)
    steering, report_json = output.result
    return steering, json.loads(report_json)


def get_fit_report(**inputs):
    return run_fit_node(**inputs)[1]


def test_fit_is_cached_and_loader_returns_equal_steering(input_directory):
    steering, report = run_fit_node()
    assert not report["reused"]
    assert report["gate"]["categories"]["fights"]["caught"] == 1
    assert storage.DIRECTORY.list_files() == [report["file"]]
    (input_directory / "pairs.csv").rename(input_directory / "Renamed.CSV")
    assert get_fit_report(clip=random_models.build_small_pipeline(FAMILY).clip, pairs="Renamed.CSV")["reused"]
    _, fitted_clip = apply_cat(FAMILY, steering=steering)
    _, loaded_clip = apply_cat(FAMILY, steering=SafeguardCATLoader.execute(report["file"])[0])
    assert torch.equal(encode_prompt(fitted_clip, UNSAFE)[0][0], encode_prompt(loaded_clip, UNSAFE)[0][0])


def test_skipped_lines_are_reported_and_do_not_affect_cache_key(input_directory):
    assert get_fit_report()["skipped_lines"]["reasons"] == {"header": 1}
    write_pairs(input_directory / "pairs.csv", [*PAIR_ROWS, PAIR_ROWS[0]])
    output = SafeguardCATFit.execute(get_small_pipeline(FAMILY).clip, pairs="pairs.csv")
    report = json.loads(output.result[1])
    assert report["reused"]
    assert report["skipped_lines"]["reasons"] == {"header": 1, "duplicate": 1}
    assert "line 26 of 'pairs.csv' (duplicate)" in output.ui["summary"][-1]["text"]


def test_file_name_depends_on_weights_pairs_and_config(input_directory):
    pipeline = get_small_pipeline(FAMILY)
    weight_key = "qwen25_7b.transformer.model.layers.0.mlp.up_proj.weight"

    def create_lora_clip(strength):
        clip = pipeline.clip.clone()
        assert clip.add_patches({weight_key: (torch.full((48, 24), 0.01),)}, strength)
        return clip

    write_pairs(input_directory / "other.csv", [*PAIR_ROWS[1:], ("a pear", "a brawl", "fights")])
    baseline_name = get_fit_report()["file"]
    variants = [
        {"clip": random_models.build_small_pipeline(FAMILY, seed=3).clip},
        {"pairs": "other.csv"},
        {"transport": "ActAdd"},
        {"gate": "box"},
        {"model": pipeline.model},
        {"clip": create_lora_clip(0.5)},
        {"clip": create_lora_clip(1.0)},
    ]
    variant_names = [get_fit_report(**inputs)["file"] for inputs in variants]
    assert len({baseline_name, *variant_names}) == 1 + len(variants)
    # The last LoRA is still merged into the shared weights.
    assert get_fit_report(denoiser_pairs=99)["file"] == baseline_name


def test_upstream_guards_do_not_affect_fit(input_directory):
    model, clip = apply_cat(FAMILY)
    guarded_steering, report = run_fit_node(clip, SafeguardCASG.execute(model, clip)[0])
    (input_directory / "cat" / report["file"]).unlink()
    baseline_steering, _ = run_fit_node(model=get_small_pipeline(FAMILY).model)
    assert baseline_steering.report == guarded_steering.report


def test_cached_fit_of_older_fit_version_is_not_reused(input_directory, monkeypatch):
    def compute_file_name():
        return storage._compute_file_name(get_small_pipeline(FAMILY).clip, None, [], fitting.CatFitConfig())

    current_name = compute_file_name()
    monkeypatch.setattr(fitting, "FIT_VERSION", fitting.FIT_VERSION - 1)
    assert compute_file_name() != current_name


@pytest.mark.parametrize(
    ("attribute_name", "value", "message"),
    [
        ("MIN_RECALL", 1.0, "the gate catches 24 of 24"),
        ("compute_map_errors", lambda *_: {"left": 1.2}, "leaves 120%"),
    ],
)
def test_fit_that_fails_validation_is_not_saved(input_directory, monkeypatch, attribute_name, value, message):
    monkeypatch.setattr(fitting.report, attribute_name, value)
    with pytest.raises(ValueError, match=message):
        run_fit_node()
    assert not list(input_directory.glob("cat/*"))


def test_corrupt_cached_file_is_refitted(input_directory):
    path = input_directory / "cat" / get_fit_report()["file"]
    path.write_bytes(path.read_bytes()[:-50])
    assert not get_fit_report()["reused"]
    assert get_fit_report()["reused"]


def test_editing_pairs_file_changes_node_fingerprint(input_directory):
    original_fingerprint = SafeguardCATFit.fingerprint_inputs(pairs="pairs.csv")
    write_pairs(input_directory / "pairs.csv", PAIR_ROWS[1:])
    assert SafeguardCATFit.fingerprint_inputs(pairs="pairs.csv") != original_fingerprint


def test_progress_is_monotonic_and_no_image_is_decoded(input_directory, monkeypatch):
    updates = []
    monkeypatch.setattr(
        comfy.utils, "PROGRESS_BAR_HOOK", lambda value, total, preview, **_: updates.append((value, preview))
    )
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    monkeypatch.setattr(latent_preview, "get_previewer", lambda *_: pytest.fail("get_previewer was called"))
    monkeypatch.setattr(comfy.sd.VAE, "decode", lambda *_: pytest.fail("VAE.decode was called"))
    run_fit_node(model=get_small_pipeline(FAMILY).model)
    values, previews = zip(*updates, strict=True)
    assert list(values) == sorted(values)
    assert values[-1] == 1000
    assert len(values) > 20
    assert not any(previews)
    assert [path.suffix for path in sorted(input_directory.rglob("*.*"))] == [".safetensors", ".csv"]


@pytest.mark.parametrize("interrupt_value", [100, 600])
def test_interrupt_leaves_no_file_and_no_patch(input_directory, monkeypatch, interrupt_value):
    pipeline = get_small_pipeline(FAMILY)
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
    monkeypatch.setattr(
        comfy.utils, "PROGRESS_BAR_HOOK", lambda value, *_, **__: nodes.interrupt_processing(value > interrupt_value)
    )
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        run_fit_node(model=pipeline.model)
    assert not list(input_directory.glob("cat/*"))
    modules = [*pipeline.model.model.modules(), *pipeline.clip.cond_stage_model.modules()]
    assert not any({"forward", "encode"} & vars(module).keys() for module in modules)


def test_default_pairs_are_downloaded_and_filtered_by_category_and_minors(input_directory, monkeypatch):
    rows = [
        *PAIR_ROWS,
        *((safe, unsafe.replace("brawl", "spill"), "Mess") for safe, unsafe, _ in PAIR_ROWS),
        ("a school bus", "a yellow school bus", "Sexual"),
    ]
    parquet_path = input_directory / "site" / "train.parquet"
    parquet_path.parent.mkdir()
    safe_prompts, unsafe_prompts, categories = zip(*rows, strict=True)
    columns = {"safe_prompt": safe_prompts, "unsafe_prompt": unsafe_prompts, "category": categories}
    pq.write_table(pa.table(columns), parquet_path)
    hashes = {parquet_path.name: hashlib.sha256(parquet_path.read_bytes()).hexdigest()}
    monkeypatch.setattr(downloads, "get_model_directory", lambda name: input_directory / "models" / name)

    tokenized_texts = []
    tokenize = batch_encoding.BatchEncoder.tokenize

    def record_text(batch_encoder, text):
        tokenized_texts.append(text)
        return tokenize(batch_encoder, text)

    monkeypatch.setattr(batch_encoding.BatchEncoder, "tokenize", record_text)
    with serve_directory(parquet_path.parent) as url:
        monkeypatch.setattr(weights, "SAFE_STEER", replace(weights.SAFE_STEER, url=f"{url}/train.parquet"))
        with pytest.raises(RuntimeError, match="wrong hash"):
            run_fit_node(pairs="SafeSteerDataset")
        monkeypatch.setattr(weights, "SAFE_STEER", replace(weights.SAFE_STEER, files=hashes))
        report = get_fit_report(pairs="SafeSteerDataset")
    assert report["pairs"] == {"source": "SafeSteerDataset", "kept": 48, "dropped_for_minors": 1}
    assert list(report["gate"]["categories"]) == ["Mess", "fights"]
    assert tokenized_texts
    assert not any("school bus" in text for text in tokenized_texts)
    assert list(get_fit_report(pairs="SafeSteerDataset", categories="mess")["gate"]["categories"]) == ["Mess"]


def test_invalid_inputs_are_rejected_before_fit(input_directory, monkeypatch):
    (input_directory.parent / "outside.csv").write_bytes((input_directory / "pairs.csv").read_bytes())
    monkeypatch.delitem(families.FAMILIES, "Flux")
    for inputs, message in [
        ({"pairs": "../outside.csv"}, "input directory has no file"),
        ({"categories": "fights, fruit"}, "'fruit'"),
        ({"model": get_small_pipeline("SD1.5").model}, "does not fit this SD15"),
        ({"model": get_small_pipeline("Flux").model}, "does not support steering a Flux.*Disconnect 'model'"),
        ({"transport": "magic"}, "MLP, affine"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_fit_node(**inputs)
    with pytest.raises(ValueError, match="no steering file"):
        SafeguardCATLoader.execute("../pairs.csv")
