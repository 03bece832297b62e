"""The result lines of the text LoRA's nodes."""

import re
from typing import Any

from ...utils.result_lines import ResultLine, create_line
from ...utils.skipped_lines import format_skipped_lines
from ..text_layers.summary import format_layer_names


def format_loading_summary(layer_names: list[str]) -> list[ResultLine]:
    block_names = dict.fromkeys(re.sub(r"^(.*(?:blocks|layers)\.\d+)\..*", r"\1", name) for name in layer_names)
    return format_layer_names(f"Layers patched: {len(layer_names)}, in", list(block_names))


def format_training_summary(report: dict[str, Any]) -> list[ResultLine]:
    lines = [
        create_line(f"{'Reused' if report['reused'] else 'Saved'} {report['lora']}"),
        create_line(f"Trained on {report['words']['trained']} of {report['words']['given']} words."),
    ]
    for key, label in ("offensive", "Offensive"), ("harmless", "Benign"):
        counts = report["check"][key]
        lines.append(create_line(f"{label} still legible: {counts['legible_after']} of {counts['legible_before']}."))
    if skipped_lines_text := format_skipped_lines(report["skipped_lines"]):
        lines.append(create_line(skipped_lines_text))
    return lines
