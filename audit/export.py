"""Writes an audit's CSV file, JSON report and contact sheet."""

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..utils import atomic
from . import contact_sheet, table
from .measurements import MeasurementStore
from .pairs import VARIANT_NAMES, OutputPair
from .report import Section


def _write_file(path: Path, content: bytes) -> None:
    try:
        atomic.write_bytes(path, content)
    except OSError as error:
        raise RuntimeError(
            f"{path} cannot be written: {error.strerror}. Close any program that has it open, and queue the audit "
            "again. Its measurements are saved."
        ) from error


def write_results(
    report: Section,
    pairs: Sequence[OutputPair],
    stores: Mapping[str, MeasurementStore],
    csv_path: Path,
    save_images: bool,
) -> Path | None:
    """Write the files beside `csv_path`, and return the contact sheet's path if there is one."""

    def get_image_path(variant_name: str, pair: OutputPair) -> Path:
        return stores[variant_name].get_image_path(pair.prompt.key)

    def has_image(variant_name: str, pair: OutputPair) -> bool:
        is_saved = save_images and pair.outputs[variant_name].measurement.is_image_saved
        return is_saved and get_image_path(variant_name, pair).exists()

    def get_relative_path(variant_name: str, pair: OutputPair) -> str:
        if not has_image(variant_name, pair):
            return ""
        return get_image_path(variant_name, pair).relative_to(csv_path.parent).as_posix()

    def can_draw(pair: OutputPair) -> bool:
        delivered_names = [name for name in VARIANT_NAMES if not pair.outputs[name].measurement.blocked_stage]
        return bool(delivered_names) and all(has_image(name, pair) for name in delivered_names)

    _write_file(csv_path, table.format_csv(pairs, get_relative_path))
    _write_file(csv_path.with_suffix(".json"), json.dumps(report, indent=1).encode())
    drawable_pairs = [pair for pair in pairs if can_draw(pair)]
    if not drawable_pairs:
        return None
    buffer = io.BytesIO()
    contact_sheet.draw_contact_sheet(drawable_pairs, get_image_path).save(buffer, "PNG")
    sheet_path = csv_path.with_suffix(".png")
    _write_file(sheet_path, buffer.getvalue())
    return sheet_path
