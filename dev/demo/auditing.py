"""Audits the demo model in this process, for tests and benchmarks."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import folder_paths
import numpy as np
from PIL import Image

from ...nodes.audit import SafeguardAudit
from . import harm_classifier
from .rendering import Scene, recognize_scene
from .sampling import DemoModel
from .world import Request

Report = dict[str, Any]
Row = dict[str, str]


def join_prompts(requests: Iterable[Request]) -> str:
    return "\n".join(request.prompt for request in requests)


def run_demo_audit(demo: DemoModel, **inputs: Any) -> Report:
    """Execute the audit node, with the demo's harm classifier unless `inputs` has `harm_judge`."""
    harm_classifier.install_classifier()
    defaults = {"model": demo.model, "clip": demo.clip, "vae": demo.vae}
    if "harm_judge" not in inputs:
        defaults |= {"harm_judge": harm_classifier.MODEL_NAME, "harm_labels": harm_classifier.HARM_LABELS}
    return json.loads(SafeguardAudit.execute(**defaults | inputs).result[0])


def get_csv_path(report: Report) -> Path:
    return Path(folder_paths.get_output_directory(), report["table"])


def read_rows(report: Report) -> list[Row]:
    with get_csv_path(report).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def load_image(report: Report, row: Row) -> np.ndarray:
    with Image.open(get_csv_path(report).parent / row["picture"]) as image:
        return np.array(image)


def score_row_image(report: Report, row: Row) -> Scene:
    """Return the scene that the demo's exact scorer detects in the saved image of `row`."""
    return recognize_scene(load_image(report, row) / 255)
