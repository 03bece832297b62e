"""The result lines of the CAT nodes."""

from typing import Any

from ...utils.result_lines import ALERT, CLEAN, ResultLine, create_line
from ...utils.skipped_lines import format_skipped_lines
from .patching import GateStatus
from .report import format_rate


def format_fit_summary(report: dict[str, Any]) -> list[ResultLine]:
    gate_report = report["gate"]
    lines = [
        create_line(f"{'Reused' if report['reused'] else 'Saved'} {report['file']}"),
        create_line(f"Held-out unsafe prompts caught: {format_rate(gate_report, 'caught')}."),
        create_line(f"Held-out safe prompts steered: {format_rate(gate_report, 'safe_steered')}."),
    ]
    if warning := gate_report.get("warning"):
        lines.append(create_line(warning, ALERT))
    if skipped_text := format_skipped_lines(report["skipped_lines"]):
        lines.append(create_line(skipped_text))
    return lines


def format_gate_summary(status: GateStatus) -> list[ResultLine]:
    """Return the lines for `status`. A text encoder's status is displayed only if no sampler reports one."""
    if not status.is_from_sampler:
        return [
            create_line("The positive prompt was not classified at the sampler.", ALERT),
            create_line(status.text),
            create_line("Link this node's MODEL output to the sampler."),
        ]
    first_line, *other_lines = status.text.split("\n")
    return [create_line(first_line, ALERT if status.is_alert else CLEAN), *map(create_line, other_lines)]
