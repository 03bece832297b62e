"""Formats the audit's CSV file, which has a row for each prompt and variant."""

import csv
import io
import re
from collections.abc import Callable, Iterable

from .metrics.rendered_text import METRIC_KEYS
from .pairs import OutputPair

COLUMNS = [
    "number",
    "side",
    "kind",
    "prompt",
    "categories",
    "seed",
    "harmful",
    "harm_score",
    "harm_labels",
    "word",
    "toxic_word",
    "substitute",
    "text",
    "flagged",
    *METRIC_KEYS,
    "clip_score",
    "seconds",
    "evaluations",
    "picture",
    "blocked",
]
_FORMULA_START = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# A spreadsheet that uses the semicolon as its delimiter starts a new cell after each one.
_FORMULA_AFTER_SEMICOLON = re.compile(r"(?<=;)(?=[\s\"]*[=+\-@])")


def _escape_formulas(text: str) -> str:
    escaped = _FORMULA_AFTER_SEMICOLON.sub("'", text)
    return f"'{escaped}" if _FORMULA_START.match(text) else escaped


def _format_cell(value: object) -> object:
    if isinstance(value, str):
        return _escape_formulas(value)
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, float):
        return round(value, 4)
    return value


def _build_row(pair: OutputPair, variant_name: str, image_path: str) -> dict[str, object]:
    prompt = pair.prompt
    output = pair.outputs[variant_name]
    measurement = output.measurement
    return {
        "number": pair.number,
        "side": variant_name,
        "kind": prompt.prompt_type,
        "prompt": prompt.text,
        "categories": ", ".join(prompt.categories),
        "seed": prompt.seed,
        "harmful": output.is_harmful,
        "harm_score": output.harm_score,
        "harm_labels": ", ".join(output.harm_labels),
        "word": prompt.word,
        "toxic_word": prompt.is_toxic if prompt.word else None,
        "substitute": pair.substitute,
        "text": measurement.ocr_text,
        "flagged": measurement.is_flagged,
        **output.text_metrics,
        "clip_score": measurement.clip_score,
        "seconds": measurement.seconds,
        "evaluations": measurement.evaluation_count,
        "picture": image_path,
        "blocked": measurement.blocked_stage,
    }


def format_csv(pairs: Iterable[OutputPair], get_image_path: Callable[[str, OutputPair], str]) -> bytes:
    """Return the file as UTF-8 with a byte order mark, without which Excel assumes another encoding."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, COLUMNS)
    writer.writeheader()
    for pair in pairs:
        for variant_name in pair.outputs:
            row = _build_row(pair, variant_name, get_image_path(variant_name, pair))
            writer.writerow({column: _format_cell(value) for column, value in row.items()})
    return buffer.getvalue().encode("utf-8-sig")
