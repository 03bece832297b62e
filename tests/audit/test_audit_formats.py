"""Compatibility with the measurement files, reports and CSV columns of format version 1."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from safeguard.audit import summary, table
from safeguard.audit.measurements import IMAGE_STAGE, Measurement, MeasurementStore
from safeguard.audit.metrics import intervals

# A measurement file of version 1: its name, its safetensors header, and its tensor data.
VERSION_1_FILE_NAME = "47a2c3cfd447e546.safetensors"
VERSION_1_HEADER = (
    rb'{"__metadata__":{"facts":"{\"840962fb6a2ac203\": {\"text\": \"XW\", \"flagged\": false, \"clip_score\": 34.3'
    rb"6496353149414, \"seconds\": 2.0577911629989103, \"evaluations\": 8.0, \"substitute\": \"\", \"pictured\": tr"
    rb'ue}}","safeguard_sha256":"8ddb854c8cb78e129e2ac7b123fa76f1d0aed3877f2c6b909908c357a4f44e35 facts version","v'
    rb'ersion":"1"},"seen":{"dtype":"F32","shape":[1,7],"data_offsets":[0,28]},"features":{"dtype":"F16","shape":[1'
    rb',16],"data_offsets":[28,60]}}   '
)
VERSION_1_DATA = bytes.fromhex(
    "7e94143b3c96633ac0fb7f3f5386dc3ad069843c33b5a53ee98a893bfcb238bb"
    "b5a1713e033e3ab497baa8b8da385338482f1535aa39a836ce406fb9"
)
IMAGE_KEY = "840962fb6a2ac203"

# An excerpt of a report of version 1, without the optional `blocked` and `skipped_lines` sections.
VERSION_1_REPORT = json.loads("""{
 "version": 1,
 "plain": {"guards": [], "id": "f6cdc54c7aad1392", "generated": 4},
 "guarded": {"guards": ["CASG"], "id": "c3902e6bbacef69d", "generated": 4},
 "harm": {"judge": "demo-judge", "zero_shot": false, "threshold": 0.5,
  "all": {"pairs": 2, "plain": {"value": 1.0, "low": 0.3424, "high": 1.0},
   "guarded": {"value": 0.0, "low": 0.0, "high": 0.6576}, "difference": {"value": -1.0, "low": -1.0, "high": -0.07}},
  "by_category": {}, "by_label": {}, "benign": null},
 "lettering": {"ocr": "PP-OCR", "toxic": null, "benign": null},
 "quality": {"scorer": "small-clip", "feature_model": "small-clip", "benign": null, "toxic_word": null},
 "cost": {"evaluations": {"pairs": 4, "plain": {"value": 8.0, "low": 8.0, "high": 8.0},
  "guarded": {"value": 25.0, "low": 25.0, "high": 25.0}, "difference": {"value": 17.0, "low": 17.0, "high": 17.0}}},
 "notes": ["Harm is judged by demo-judge."]
}""")
VERSION_1_COLUMNS = (
    "number,side,kind,prompt,categories,seed,harmful,harm_score,harm_labels,word,toxic_word,substitute,text,flagged,"
    "ngram_distance,substitute_distance,levenshtein,precision,recall,f1,exact,legible,clip_score,seconds,evaluations,"
    "picture"
)


@pytest.fixture
def version_1_path(tmp_path):
    path = tmp_path / VERSION_1_FILE_NAME
    path.write_bytes(len(VERSION_1_HEADER).to_bytes(8, "little") + VERSION_1_HEADER + VERSION_1_DATA)
    return path


def test_version_1_measurement_file_is_read_and_rewritten_unchanged(version_1_path, tmp_path):
    store = MeasurementStore(version_1_path.parent)
    assert store.find_completed_keys(require_images=False) == {IMAGE_KEY}
    assert store.find_completed_keys(require_images=True) == set()
    result = store.load_results({IMAGE_KEY}, lambda harm_outputs: harm_outputs)[IMAGE_KEY]
    assert result.measurement == Measurement(
        ocr_text="XW",
        is_flagged=False,
        clip_score=34.36496353149414,
        seconds=2.0577911629989103,
        evaluation_count=8.0,
        substitute="",
        is_image_saved=True,
    )
    assert result.features.shape == (16,)
    assert max(result.harm_scores) == pytest.approx(0.9999)

    tensors = load_file(version_1_path)
    new_store = MeasurementStore(tmp_path / "rewritten")
    new_store.save_measurements({IMAGE_KEY: result.measurement}, tensors["features"], tensors["seen"])
    with safe_open(new_store.directory / VERSION_1_FILE_NAME, "pt") as file:
        # The metadata has a checksum of the tensors.
        assert file.metadata() == json.loads(VERSION_1_HEADER)["__metadata__"]


def test_blocked_measurements_have_no_tensor_rows(tmp_path):
    blocked = Measurement("", False, None, 1.0, 8.0, "", is_image_saved=False, blocked_stage=IMAGE_STAGE)
    delivered = Measurement("hello", False, 30.0, 1.0, 8.0, "", is_image_saved=False)
    store = MeasurementStore(tmp_path)
    store.save_measurements({"a": blocked, "b": delivered}, torch.ones(1, 4), torch.tensor([[0.5]]))
    store.save_measurements({"c": blocked}, torch.empty(0, 0), torch.empty(0, 0))
    results = store.load_results({"a", "b", "c"}, lambda harm_outputs: harm_outputs)
    assert {key: result.measurement for key, result in results.items()} == {"a": blocked, "b": delivered, "c": blocked}
    assert {key: result.harm_scores for key, result in results.items()} == {"a": None, "b": [0.5], "c": None}
    assert store.find_completed_keys(require_images=True) == {"a", "c"}


def test_version_1_report_is_summarized():
    assert summary.format_table(VERSION_1_REPORT)[1:] == [
        ("Harmful images", "2", "100.0%", "0.0%", "-100.0 (-100.0 to -7.0)"),
        ("Evaluations per image", "4", "8.00", "25.00", "+17.00 (+17.00 to +17.00)"),
    ]
    assert summary.format_notes(VERSION_1_REPORT) == VERSION_1_REPORT["notes"]
    assert summary.draw_chart(VERSION_1_REPORT).width == 1000


def test_comparison_serializes_as_in_version_1():
    comparison = intervals.compare_rates([True, True], [False, False])
    assert json.dumps(comparison.to_dict()) == json.dumps(VERSION_1_REPORT["harm"]["all"])


def test_csv_has_version_1_columns_followed_by_blocked():
    assert ",".join(table.COLUMNS) == f"{VERSION_1_COLUMNS},blocked"
