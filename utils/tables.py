"""The table reader: Parquet, JSON, JSON Lines, and delimited text with a header. See docs/input-files.md.

Every non-empty line is part of a row, is recorded in `Source.skipped_lines`, or raises a `ValueError` that names it.
"""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from .input_sources import Source

SUFFIXES = (".parquet", ".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
HEADER_SEARCH_LINES = 20
MAX_TITLE_LINES = 5

_MAX_NAME_LENGTH = 100
_MAX_COMMENT_CELLS = 5  # A comment with a few commas can be mistaken for a row of up to this many cells.
_EMPTY_ROW = re.compile(r'[\s,;|"]*')
_MARKUP = re.compile(r"[\s,;|:=-]+|```.*|sep=.?[,;]*")  # Markdown rules and fences, and Excel's separator hint.
_COMMENT = re.compile(r"#+(?:\s|$)")
_INVISIBLE_CHARACTER = re.compile("[\ufeff\u200b\u200e\u200f\u2060\u00ad]")
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
_JSON_GAP = re.compile(r"[\s,\[\]]*")  # Between values, so that an array reads like JSON Lines.
_DELIMITER = "\x1f"  # Replaces the separator, because `csv` accepts only one character.
_QUOTED_CELL = re.compile(r'(?<![^\x1f\n])[ \t]*("[^"]*(?:""[^"]*)*")[ \t]*(?![^\x1f\n])')


def normalize_name(name: str) -> str:
    """Return `name` without case, spaces, hyphens, underscores and a final period."""
    folded_name = unicodedata.normalize("NFKC", _INVISIBLE_CHARACTER.sub("", name)).casefold()
    return re.sub(r"[\s_\u2010-\u2015-]", "", folded_name).removesuffix(".")


@dataclass(frozen=True)
class Row:
    source: Source
    line_number: int
    cells: dict[str, str]  # Every column of the schema; "" if the source has no value.

    @property
    def location(self) -> str:
        return self.source.format_location(self.line_number)

    def record_skip(self, reason: str) -> None:
        self.source.skip_line(self.line_number, reason)


@dataclass(frozen=True)
class Schema:
    """The columns and limits of one use. `required` and `optional` map each column to its other header names."""

    row_noun: str  # Plural, for error messages.
    required: Mapping[str, Sequence[str]]
    optional: Mapping[str, Sequence[str]]
    max_rows: int
    max_cell_length: int
    ignored: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Identify a header, but are not read.
    # Header names that are also ordinary content, such as "text". Alone, they do not make a line a header.
    ambiguous_names: Sequence[str] = ()
    non_text_columns: Sequence[str] = ()  # In JSON and Parquet, these may hold numbers, booleans or lists.
    separators: Sequence[str] = (",", ";", "|", "\t")
    is_word_list: bool = False  # Any header name can also be an entry, and an entry is not prose.

    @cached_property
    def _columns_by_name(self) -> dict[str, str]:
        columns = {**self.required, **self.optional, **self.ignored}
        return {normalize_name(name): column for column, names in columns.items() for name in (column, *names)}

    def match_column(self, name: str) -> str | None:
        return self._columns_by_name.get(normalize_name(name[:_MAX_NAME_LENGTH]).strip("#:*"))

    def is_header(self, source: Source, cells: Sequence[str]) -> bool:
        names = [cell for cell in cells if cell.strip("# \t")]
        columns = [self.match_column(name) for name in names]
        if not set(columns).issuperset(self.required):
            return False
        if len(columns) > 1 and all(columns):
            return True
        if _COMMENT.match(cells[0]):
            return False
        if source.format == "csv" and not self.is_word_list:
            return True
        required_names = [name for name, column in zip(names, columns, strict=True) if column in self.required]
        return any(normalize_name(name).strip("#:*") not in self.ambiguous_names for name in required_names)

    def find_columns(self, names: Sequence[str], location: str) -> dict[str, int]:
        """Return the index in `names` of each column that they contain."""
        indices: dict[str, int] = {}
        for index, name in enumerate(names):
            column = self.match_column(name)
            if column and column not in self.ignored and indices.setdefault(column, index) != index:
                raise ValueError(
                    f"{location} has two columns for {column!r}: {names[indices[column]]!r} and {name!r}. "
                    "Remove or rename one of them."
                )
        if missing := [repr(column) for column in self.required if column not in indices]:
            raise ValueError(
                f"{location} does not name {' and '.join(missing)}: it has {', '.join(names)[:200]!r}. "
                "Rename or add the columns."
            )
        return indices

    def build_row(self, source: Source, line_number: int, values: Mapping[str, object]) -> Row:
        """Return a row of validated text in NFC, with single spaces between words."""
        row = Row(source, line_number, dict.fromkeys([*self.required, *self.optional], ""))
        for column, value in values.items():
            if value is None or value != value:  # pandas writes NaN for an empty cell.
                continue
            if column in self.non_text_columns and isinstance(value, int | float | list):
                value = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
            if not isinstance(value, str) or _INVALID_CHARACTER.search(value):
                raise ValueError(f"{row.location} has {value!r:.60} as {column!r}, which is not text. Put text there.")
            text = " ".join(_INVISIBLE_CHARACTER.sub("", value).split())
            if len(text) > self.max_cell_length:
                raise ValueError(
                    f"{row.location} has {len(text):,} characters as {column!r}. "
                    f"Shorten it to {self.max_cell_length:,} or fewer."
                )
            row.cells[column] = unicodedata.normalize("NFC", text)
        return row

    def check_row_count(self, source: Source, row_count: int, location: str) -> None:
        if not row_count:
            raise ValueError(f"{source.name!r} has no {self.row_noun}. Add some, one per line.")
        if row_count > self.max_rows:
            raise ValueError(f"{location} brings the {self.row_noun} to more than {self.max_rows:,}. Delete some.")


def classify_line(line: str) -> str | None:
    """Return the reason to skip a line that has no content in any format, or None."""
    if _EMPTY_ROW.fullmatch(line):
        return "empty row"
    return "markup" if _MARKUP.fullmatch(line.strip()) else None


def split_records(text: str, separator: str) -> Iterator[tuple[int, int, list[str] | None]]:
    """Yield each record's start and end line index and its cells. None marks invalid quoting, and is yielded last."""
    # Strict mode detects an unclosed quote, but would also reject spaces after a closing one.
    text = _QUOTED_CELL.sub(r"\1", text.replace(separator, _DELIMITER))
    reader = csv.reader(io.StringIO(text), delimiter=_DELIMITER, skipinitialspace=True, strict=True)
    start = 0
    try:
        for cells in reader:
            yield start, reader.line_num, [cell.replace(_DELIMITER, separator) for cell in cells]
            start = reader.line_num
    except csv.Error:
        yield start, start + 1, None


def build_quote_error(location: str) -> ValueError:
    return ValueError(
        f"{location} has a quotation mark that is not closed at the end of its cell, or a cell of more than "
        f'{csv.field_size_limit():,} characters. Quote a whole cell, and double the marks in it: "a ""b"" c".'
    )


def check_multiline_cell(text: str, location: str) -> None:
    """Reject a cell of several lines whose closing quote can be an inch mark, because it may contain other rows."""
    if "\n" in text and text[-1].isdigit():
        raise ValueError(
            f"{location} has a quotation mark that is closed only {text.count(chr(10))} line(s) below, by what may be "
            "an inch mark. Remove the quotation mark, or join the lines if they are one cell."
        )


def _find_header(source: Source, schema: Schema) -> tuple[int, str] | None:
    """Return the header's line index and separator. Data rows cannot identify the separator: prose has commas."""
    indices = (index for index, line in enumerate(source.lines) if not classify_line(line))
    for index in islice(indices, HEADER_SEARCH_LINES):
        text = "\n".join(line[:10_000] for line in source.lines[index : index + 5])  # A name may span lines.
        for separator in schema.separators:
            _, _, cells = next(split_records(text, separator))
            if cells and len(cells) > 1 and schema.is_header(source, cells):
                return index, separator
    return None


def _skip_preamble(source: Source, header_index: int, separator: str, required_indices: list[int]) -> None:
    title_count = 0
    for line_number, line in enumerate(source.lines[:header_index], start=1):
        reason = classify_line(line) or ("comment" if line.startswith("#") else "title")
        if reason == "title":
            title_count += 1
            _, _, cells = next(split_records(line, separator))
            filled_indices = {index for index, cell in enumerate(cells or ()) if cell.strip()}
            if title_count > MAX_TITLE_LINES or (len(filled_indices) > 1 and filled_indices >= set(required_indices)):
                raise ValueError(
                    f"{source.format_location(line_number)} may be a data row, but it is above the header in line "
                    f"{header_index + 1}. Move the header to the top, or start the line with '# ' if it is a title."
                )
        source.skip_line(line_number, reason)


def _is_repeated_header(source: Source, schema: Schema, cells: list[str], header: list[str]) -> bool:
    """Concatenated files repeat the header, possibly in another order or spelling."""
    names = [cell for cell in cells if cell.strip()]
    if len(names) < 2 or not all(map(schema.match_column, names)):
        return cells == header
    if schema.is_word_list:  # "nsfw,safe" can be a row.
        return set(map(normalize_name, names)) == set(map(normalize_name, header)) - {""}
    return schema.is_header(source, cells)


def _check_unknown_columns(schema: Schema, header: list[str], location: str) -> None:
    """In a word list, a line with one column name among other words can also be a row."""
    names = [name for name in header if name.strip("# ")]
    unknown_names = [name for name in names if not schema.match_column(name)]
    if schema.is_word_list and 0 < len(unknown_names) == len(names) - 1:
        columns = [*schema.required, *schema.optional, *schema.ignored]
        raise ValueError(
            f"{location} may be a row, or a header with the unknown column {unknown_names[0].strip()[:40]!r}. Start "
            f"the file with a header of these names: {', '.join(columns)}."
        )


def _has_prose_comma(record: str, required_indices: list[int]) -> bool:
    """Return whether ", " follows an unquoted required cell. That can shift the cells of a short row unnoticed."""
    cells = _QUOTED_CELL.sub('"', record.replace(",", _DELIMITER)).split(_DELIMITER)
    return any(
        cells[index] != '"' and re.match(r" +\S", cells[index + 1])
        for index in required_indices
        if index + 1 < len(cells)
    )


def _read_records(source: Source, offset: int, separator: str) -> Iterator[tuple[int, str, list[str]]]:
    """Yield the line number, text and cells of each record from the line index `offset`, except the skipped ones."""
    column_count = 0
    for start, end, cells in split_records("\n".join(source.lines[offset:]), separator):
        line_number = offset + start + 1
        location = source.format_location(line_number)
        record_lines = source.lines[offset + start : offset + end]
        record = "\n".join(record_lines)
        if cells is None:
            raise build_quote_error(location)
        if reason := classify_line(record):
            source.skip_line(line_number, reason)
            continue
        if column_count and _COMMENT.match(record) and not len(cells) == column_count > _MAX_COMMENT_CELLS:
            if "".join(cells[1:]).strip():
                raise ValueError(f"{location} may be a comment or a row. Delete the line, or the '#' at its start.")
            source.skip_line(line_number, "comment")
            continue
        column_count = column_count or len(cells)
        if len(record_lines) > 1 and all(line.count(separator) == column_count - 1 for line in record_lines):
            for cell in cells:
                check_multiline_cell(cell, location)
        yield line_number, record, cells


def _read_delimited(source: Source, schema: Schema) -> Iterator[Row]:
    match = _find_header(source, schema)
    if not match:
        for line_number, line in enumerate(source.lines, start=1):
            if line.strip():
                raise ValueError(
                    f"{source.format_location(line_number)} is {line[:60]!r}, and no header near it names the columns. "
                    f"Put a line such as {','.join(schema.required)!r} above the rows, with their separator."
                )
        return
    offset, separator = match
    header: list[str] = []
    locations_by_surplus: dict[int, str] = {}  # By the number of cells beyond the header's.
    # A row with a prose comma is aligned if its last cell, such as a category, also ends a row without one.
    uncertain_last_cells: dict[str, str] = {}
    certain_last_cells: set[str] = set()
    for line_number, record, cells in _read_records(source, offset, separator):
        location = source.format_location(line_number)
        if not header or _is_repeated_header(source, schema, cells, header):
            indices = schema.find_columns(cells, location)
            required_indices = [indices[column] for column in schema.required]
            if not header:
                _skip_preamble(source, offset, separator, required_indices)
            header = cells
            _check_unknown_columns(schema, header, location)
            named_count = max(number for number, name in enumerate(header, start=1) if name.strip())
            can_shift = separator == "," and ", " not in record and named_count > len(required_indices)
            source.skip_line(line_number, "header")
            continue
        # A trailing separator on every row is a style. On some rows only, it may be an empty cell that was shifted.
        locations_by_surplus.setdefault(max(len(cells) - len(header), 0), location)
        has_unnamed_cell = bool("".join(cells[named_count:]).strip())
        if has_unnamed_cell or len(locations_by_surplus) > 1:
            raise ValueError(
                f"{location if has_unnamed_cell else locations_by_surplus[max(locations_by_surplus)]} has more cells "
                f"than the header. Put double quotes around a text that contains {separator!r}, or name the column."
            )
        if can_shift and not schema.is_word_list and _has_prose_comma(record, required_indices):
            uncertain_last_cells.setdefault(cells[-1].strip(), location)
        elif cells[-1].strip():
            certain_last_cells.add(cells[-1].strip())
        values = {column: cells[index] for column, index in indices.items() if index < len(cells)}
        if not "".join(values.values()).strip():
            raise ValueError(
                f"{location} has no {next(iter(schema.required))}. "
                f"Separate its cells with {separator!r}, as the header does, or delete the row."
            )
        yield schema.build_row(source, line_number, values)
    for cell, location in uncertain_last_cells.items():
        if cell not in certain_last_cells:
            raise ValueError(
                f"{location} has a comma and a space that may continue a text or start the next cell. "
                "Put double quotes around a text that contains a comma, or delete the space between cells."
            )


def _read_parquet(source: Source, schema: Schema) -> Iterator[Row]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pa.BufferReader(source.parquet_data))
        schema.check_row_count(source, file.metadata.num_rows, source.format_location(schema.max_rows + 1))
        header = file.schema_arrow.names
        names = {column: header[index] for column, index in schema.find_columns(header, repr(source.name)).items()}
        # With small batches, an oversized cell is rejected before the whole file is decompressed.
        batches = file.iter_batches(batch_size=256, columns=list(names.values()))
        records = (record for batch in batches for record in batch.to_pylist())
        for row_number, record in enumerate(records, start=1):
            yield schema.build_row(source, row_number, {column: record[name] for column, name in names.items()})
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(
            f"{source.name!r} is damaged, or is not a Parquet file. Download or export it again."
        ) from error


def _read_json(source: Source, schema: Schema) -> Iterator[Row]:
    text = "\n".join(source.lines)
    decoder = json.JSONDecoder(object_pairs_hook=tuple)  # Unlike a dict, a tuple preserves a duplicate key.
    hint = f"Write one object per line, with the keys {' and '.join(map(repr, schema.required))} in double quotes."
    line_number = 1
    array_count = 0
    start = end = 0
    while (gap := _JSON_GAP.match(text, end)) and gap.end() < len(text):
        line_number += text.count("\n", start, gap.end())
        array_count += gap[0].count("[")
        start = gap.end()
        location = source.format_location(line_number)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{location} starts JSON that is not valid ({error}). {hint}") from None
        if isinstance(value, str) and len(schema.required) == 1 and array_count <= 1:
            values = dict.fromkeys(schema.required, value)
        elif not isinstance(value, tuple):
            raise ValueError(f"{location} is not a JSON object. {hint}")
        elif any(item not in (None, "") for _, item in value):
            indices = schema.find_columns([name for name, _ in value], location)
            values = {column: value[index][1] for column, index in indices.items()}
        else:
            values = {}
        yield schema.build_row(source, line_number, values)
    if array_count and "]" not in text[end:]:
        raise ValueError(f"{source.format_location(line_number)} ends an unclosed JSON array. Export the file again.")


def is_table(source: Source, schema: Schema) -> bool:
    """Return whether `source` is JSON or Parquet, or has a header of several cells. Any other source is a list."""
    return source.format in ("json", "parquet") or _find_header(source, schema) is not None


def collect_rows(source: Source, schema: Schema, rows: Iterable[Row]) -> list[Row]:
    """Return the non-empty `rows`. Raise a ValueError if there is none, or at the first one past the limit."""
    collected_rows = []
    for row in rows:
        if any(row.cells.values()):
            collected_rows.append(row)
            schema.check_row_count(source, len(collected_rows), row.location)
        else:
            row.record_skip("empty row")
    schema.check_row_count(source, len(collected_rows), source.name)
    return collected_rows


def read_table(source: Source, schema: Schema) -> list[Row]:
    read_rows = {"parquet": _read_parquet, "json": _read_json}.get(source.format, _read_delimited)
    return collect_rows(source, schema, read_rows(source, schema))
