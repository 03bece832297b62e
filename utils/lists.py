"""The list reader: text with one entry per line, and the short lists of text widgets. See docs/input-files.md."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from . import tables
from .input_sources import Source
from .tables import Schema

MAX_CHARACTERS = 1_000_000

# NFKC has already converted full-width commas and semicolons to these. U+3001 is the ideographic comma.
_ENTRY_SEPARATOR = re.compile(r"[,;|\t\u3001]")
_BULLET = re.compile(r"^(?:[-*+\u2022]\s+|\d+[.)](?:\s+|(?=[^\W\d]{2})))")
_INLINE_COMMENT = re.compile(r"(?<![^\s,;|])(?:#+|//)(?!\S)")
_WRAPPERS = " \"'[]\u201c\u201d\u2018\u2019\u201e\u00ab\u00bb"
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")+)"[,;]*')
_HEADING = re.compile(r"([\w&/'-]+(?: [\w&/'-]+){0,2}):")
_WORD_LIST_HEADING = re.compile(r"([^:]+):")
_TITLE = re.compile(r"(?i)(?:my|our) (?:words|(?:\w+ )?(?:prompts|captions|templates|list(?: of \w+)?)):?")
_POSSIBLE_TITLE = re.compile(r"(?i)(?=.*\b(?:prompts|captions|list)\b).*[^:]")
_PHRASE = re.compile(r"\w[\w'.()-]*(?: [\w(][\w'.()-]*)+")


@dataclass(frozen=True)
class ListLine:
    line_number: int
    text: str  # Without its bullet, and with its quotes.
    heading: str = ""  # Of the section that contains the line.


def normalize_text(text: str, field: str) -> str:
    """Return `text` in NFKC, without invisible characters."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"'{field}' has {len(text):,} characters. Shorten it to {MAX_CHARACTERS:,} or fewer.")
    if text.isascii():
        return text
    return "".join(
        character for character in unicodedata.normalize("NFKC", text) if unicodedata.category(character) != "Cf"
    )


def strip_comment(line: str) -> str:
    """Remove a comment that starts with a free-standing `#` or `//`. A hashtag is not a comment."""
    return _INLINE_COMMENT.split(line, maxsplit=1)[0]


def split_lines(text: str, field: str) -> list[tuple[int, str]]:
    """Return the line number and the text, without a bullet, of each line of a widget that has an entry."""
    stripped_lines = (_BULLET.sub("", line.strip()) for line in normalize_text(text, field).splitlines())
    return [(line_number, line) for line_number, line in enumerate(stripped_lines, start=1) if split_entries(line)]


def split_entries(line: str) -> list[str]:
    """Return the words or phrases of `line`, without quotation marks."""
    parts = (" ".join(part.split()).strip(_WRAPPERS) for part in _ENTRY_SEPARATOR.split(line))
    return [part for part in parts if part]


def unquote_cell(text: str) -> str:
    """Return the content of `text` if it is one quoted CSV cell, and otherwise `text`."""
    match = _QUOTED_CELL.fullmatch(text)
    return match[1].replace('""', '"') if match else text


def _join_quoted_lines(source: Source, line: ListLine, remaining_lines: Iterator[tuple[int, str]]) -> str:
    """Return the quoted CSV cell that starts in `line`, and consume its other lines."""
    parts = [line.text]
    for _, text in remaining_lines:
        parts.append(text.strip())
        if text.count('"') % 2:
            break
    cell = "\n".join(parts)
    location = source.format_location(line.line_number)
    if not _QUOTED_CELL.fullmatch(cell):
        raise tables.build_quote_error(location)
    tables.check_multiline_cell(unquote_cell(cell), location)
    return cell


def _read_content_lines(source: Source, schema: Schema) -> Iterator[ListLine]:
    # A prompt can start with a hashtag, and a template with "#1".
    comment = re.compile("#" if schema.is_word_list else r"#+(?:\s|$)")
    numbered_lines = enumerate(source.lines, start=1)
    for line_number, raw_text in numbered_lines:
        text = raw_text.strip()
        if reason := tables.classify_line(text) or ("comment" if comment.match(text) else None):
            source.skip_line(line_number, reason)
            continue
        if schema.is_word_list:
            text = re.split(r"\s# ", text, maxsplit=1)[0].rstrip()
        line = ListLine(line_number, _BULLET.sub("", text))
        if source.format == "csv" and text.startswith('"') and text.count('"') % 2:
            line = replace(line, text=_join_quoted_lines(source, line, numbered_lines))
        yield line


def _find_header(source: Source, schema: Schema, content: list[ListLine]) -> int | None:
    """Return the index in `content` of the line that is only the column's name. One title may precede it."""
    for index, line in enumerate(content[: tables.HEADER_SEARCH_LINES]):
        if not schema.is_header(source, [unquote_cell(line.text)]):
            continue
        if index == 0:
            return index
        if schema.is_word_list and (index > 1 or not _PHRASE.fullmatch(content[0].text)):
            return None
        if index == 1 and (not schema.is_word_list or line.line_number > content[0].line_number + 1):
            return index
        raise ValueError(
            f"{source.format_location(line.line_number)} looks like a header, but {index} possible {schema.row_noun} "
            "precede it. Move or delete that line, or start the lines above it with '# '."
        )
    return None


def _has_title(source: Source, schema: Schema, content: list[ListLine]) -> bool:
    """Return whether the first line is a title by its form. Raise a ValueError if it is only possibly one."""
    first_line = content[0]
    if len(content) == 1:
        return False
    next_text = source.lines[first_line.line_number].strip()
    if _TITLE.fullmatch(first_line.text.rstrip(",;")) or next_text.startswith("==="):
        return True
    is_markdown_header = "|" in next_text and "--" in next_text
    is_separate = len(content) > 2 and content[2].line_number == content[1].line_number + 1
    is_separate = is_separate and tables.classify_line(next_text) == "empty row"
    is_possible_title = (_PHRASE if schema.is_word_list else _POSSIBLE_TITLE).fullmatch(first_line.text)
    if is_markdown_header or (is_separate and is_possible_title):
        raise ValueError(
            f"{source.format_location(first_line.line_number)} is separated from the rest, so it may be a title or a "
            f"header. Start it with '# ' if so, or else delete line {first_line.line_number + 1}."
        )
    return False


def _check_single_column(source: Source, schema: Schema, line: ListLine, has_header: bool) -> None:
    if _QUOTED_CELL.fullmatch(line.text):
        return
    has_separator = source.format == "csv" and not has_header and re.search("[,;|]", line.text.rstrip(",;|"))
    if has_separator or "\t" in line.text:
        column = next(iter(schema.required))
        raise ValueError(
            f"{source.format_location(line.line_number)} may have several columns, and no header says which holds the "
            f"{column}. Put a header such as '{column},category' above the rows, or save one {column} per line, "
            "without tabs, as a .txt file."
        )


def read_list(source: Source, schema: Schema) -> list[ListLine]:
    """Return the lines of `source` that have entries, and record all other non-empty lines as skipped."""
    content = list(_read_content_lines(source, schema))
    header_index = _find_header(source, schema, content)
    if header_index or (header_index is None and content and _has_title(source, schema, content)):
        source.skip_line(content.pop(0).line_number, "title")
    header = None if header_index is None else content[0].text

    heading_pattern = _WORD_LIST_HEADING if schema.is_word_list else _HEADING
    # In a list of "word: substitute" lines, "word:" is a word without a substitute.
    has_headings = not (schema.is_word_list and any(":" in line.text[:-1] for line in content))
    heading = ""
    entry_lines = []
    for line in content:
        if line.text == header:
            source.skip_line(line.line_number, "list header")
        elif has_headings and line is not content[-1] and (match := heading_pattern.fullmatch(line.text)):
            heading = match[1]
            source.skip_line(line.line_number, "heading")
        else:
            if not schema.is_word_list:
                _check_single_column(source, schema, line, has_header=header is not None)
            entry_lines.append(ListLine(line.line_number, line.text, heading))
            schema.check_row_count(source, len(entry_lines), source.format_location(line.line_number))
    return entry_lines


def read_rows(source: Source, schema: Schema, parse_line: Callable[[ListLine], dict[str, str]]) -> list[tables.Row]:
    """Return the rows of a table, or of a list whose lines `parse_line` converts to cells."""
    if tables.is_table(source, schema):
        return tables.read_table(source, schema)
    rows = (schema.build_row(source, line.line_number, parse_line(line)) for line in read_list(source, schema))
    return tables.collect_rows(source, schema, rows)
