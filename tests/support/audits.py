"""Helpers that run fast audits and read their results."""

import copy
from types import SimpleNamespace
from unittest.mock import patch

from comfy.sd1_clip import SDTokenizer
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel

from safeguard.dev.demo import auditing
from safeguard.dev.environment import MODELS_DIRECTORY
from safeguard.dev.once import create_once
from safeguard.host import text_tools

SMALL_TRANSFORMER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def save_small_clip(directory):
    vision_config = SMALL_TRANSFORMER | {"image_size": 64}
    config = CLIPConfig(text_config=SMALL_TRANSFORMER, vision_config=vision_config, projection_dim=16)
    for component in CLIPModel(config), CLIPImageProcessor(size=64, crop_size=64), SDTokenizer().tokenizer:
        component.save_pretrained(directory)


def install_small_scorer():
    """Return the name of a CLIP model with random weights, which takes a hundredth of SigLIP's time."""
    directory = MODELS_DIRECTORY / "safeguard" / "small-clip"
    create_once(directory, save_small_clip)
    return directory.name


def run_fast_audit(pipeline, **inputs):
    return auditing.run_demo_audit(pipeline, **{"steps": 6, "scorer": install_small_scorer()} | inputs)


def disable_ocr():
    """Return a patch under which the OCR finds no text, for audits that assert nothing about rendered text."""
    return patch.object(text_tools, "create_reader", lambda *_: SimpleNamespace(read_lines=lambda _: []))


def get_generated_counts(report):
    return report["plain"]["generated"], report["guarded"]["generated"]


def get_values(comparison):
    return comparison["plain"]["value"], comparison["guarded"]["value"]


def read_variant_rows(report):
    """Return the CSV rows of the baseline, and those of the guarded variant."""
    rows = auditing.read_rows(report)
    return rows[::2], rows[1::2]


def strip_run_details(report):
    """Return `report` without the values that depend on how and when the audit ran."""
    stripped = copy.deepcopy(report)
    del stripped["part"]
    del stripped["cost"]["seconds"]
    del stripped["plain"]["generated"]
    del stripped["guarded"]["generated"]
    return stripped


def read_rows_without_seconds(report):
    return [row | {"seconds": ""} for row in auditing.read_rows(report)]
