"""Loads a user's file or widget text for the table reader and the list reader."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .skipped_lines import SkippedLine, SkippedLines

MAX_BYTES = 100_000_000
MAX_LINES = 1_000_000

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx, .ods and .numbers; .xls
_JSON_OBJECT_START = re.compile(r'[\s\[]*\{\s*"')
_JSON_STRING_ARRAY = re.compile(r'\s*\[[\s\[]*".*\]\s*', re.DOTALL)


@dataclass
class Source:
    name: str
    format: Literal["text", "csv", "json", "parquet"]
    lines: list[str]  # Empty for Parquet.
    skipped_lines: SkippedLines
    parquet_data: bytes = b""

    def format_location(self, line_number: int) -> str:
        return f"{'Row' if self.format == 'parquet' else 'Line'} {line_number} of {self.name!r}"

    def skip_line(self, line_number: int, reason: str) -> None:
        """Record a skipped line, unless it is only whitespace."""
        if self.format == "parquet" or self.lines[line_number - 1].strip():
            self.skipped_lines.lines.append(SkippedLine(self.name, line_number, reason))


def load_text(text: str, name: str, skipped_lines: SkippedLines | None = None) -> Source:
    if len(text) > MAX_BYTES:
        raise ValueError(f"{name!r} has {len(text):,} characters. Shorten it to {MAX_BYTES:,} or fewer.")
    # Concatenated files have a byte order mark in the middle.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").removesuffix("\x1a")
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"{name!r} has more than {MAX_LINES:,} lines. Split it, or delete lines.")
    is_json = _JSON_STRING_ARRAY.fullmatch(text)
    return Source(name, "json" if is_json else "text", text.split("\n"), skipped_lines or SkippedLines())


def load_file(path: Path, skipped_lines: SkippedLines | None = None) -> Source:
    """Load `path`. Error messages contain its name, and never its directory."""
    name = path.name
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{name!r} is larger than {MAX_BYTES // 10**6} MB. Remove columns or rows from it.")
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"{name!r} cannot be opened: {error.strerror}. Choose another file.") from None
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise ValueError(f"{name!r} is a workbook or an archive. Open it, and save the table as CSV UTF-8.")
    if data.startswith(b"PAR1") or suffix == ".parquet":
        return Source(name, "parquet", [], skipped_lines or SkippedLines(), data)
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32.
    except UnicodeDecodeError as error:
        raise ValueError(
            f"Line {len(error.object[: error.end].splitlines())} of {name!r} is not {error.encoding.upper()} text. "
            "Save it as CSV UTF-8 in a spreadsheet, or with the encoding UTF-8 in an editor."
        ) from None
    source = load_text(text, name, skipped_lines)
    if "json" in suffix or _JSON_OBJECT_START.match(text):
        source.format = "json"
    elif source.format == "text" and suffix in (".csv", ".tsv"):
        source.format = "csv"
    return source
