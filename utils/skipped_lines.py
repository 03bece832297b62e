"""Records the input lines that a reader skips, for reports and result summaries."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

MAX_REPORTED_LINES = 100
_MAX_SUMMARY_LINES = 3


@dataclass(frozen=True, slots=True)
class SkippedLine:
    """The field names are report keys."""

    source: str  # A file name or a widget name.
    line: int  # From 1. For Parquet, the row number.
    reason: str


@dataclass
class SkippedLines:
    lines: list[SkippedLine] = field(default_factory=list)

    def to_report(self) -> dict[str, Any]:
        """Return the value of a report's `skipped_lines` key. Only `lines` is truncated."""
        return {
            "count": len(self.lines),
            "reasons": dict(Counter(line.reason for line in self.lines)),
            "lines": [asdict(line) for line in self.lines[:MAX_REPORTED_LINES]],
        }


def format_skipped_lines(report: dict[str, Any]) -> str:
    """Return one sentence about a `SkippedLines.to_report` value, or "" if it has only table headers."""
    count = report["count"] - report["reasons"].get("header", 0)
    if not count:
        return ""
    lines = [line for line in report["lines"] if line["reason"] != "header"][:_MAX_SUMMARY_LINES]
    examples = ", ".join(f"line {line['line']} of {line['source']!r} ({line['reason']})" for line in lines)
    remainder = f" and {count - len(lines):,} more" if count > len(lines) else ""
    return f"Skipped {count:,} input {'line' if count == 1 else 'lines'}: {examples}{remainder}."
