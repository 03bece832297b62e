"""The schema of a user's prompt templates."""

import re
from pathlib import Path

from ...utils import input_sources, lists, tables
from ...utils.skipped_lines import SkippedLines

SLOT = "{}"

_SCHEMA = tables.Schema(
    row_noun="templates",
    required={"template": ("templates", "prompt", "prompts", "text", "texts", "caption", "captions")},
    optional={},
    max_rows=5_000,
    max_cell_length=2_000,
)
_NAMED_SLOT = re.compile(r"(?i)\{\{ ?word ?\}\}|\{ ?(?:word ?)?\}|<word>")
_EMPTY_QUOTES = re.compile("(?<!})([\"\u201c\u201d\u201e](?=[\"\u201c\u201d])|['\u2018](?=['\u2019]))(.)(?!{)")


def fill_template(template: str, word: str) -> str:
    return template.replace(SLOT, word)


def _normalize_slots(text: str) -> str:
    return _EMPTY_QUOTES.sub(rf"\1{SLOT}\2", _NAMED_SLOT.sub(SLOT, text))


def _unquote_template(line: str) -> str:
    line = line.strip(" ,;|")
    cell = lists.unquote_cell(line)
    if cell in (line, SLOT):
        return line
    # A spreadsheet doubles the quotes inside a quoted cell, and a person does not.
    return cell if SLOT in _normalize_slots(cell) else line[1:-1]


def read_templates(path: Path, skipped_lines: SkippedLines | None = None) -> list[str]:
    """Return the distinct templates, with `SLOT` for the word. Quotes that marked a slot remain around it."""
    source = input_sources.load_file(path, skipped_lines)
    rows = lists.read_rows(source, _SCHEMA, lambda line: {"template": _unquote_template(line.text)})
    templates: dict[str, None] = {}
    for row in rows:
        template = _normalize_slots(row.cells["template"])
        if SLOT not in template:
            raise ValueError(
                f'{row.location} has no slot for the word. Put "" or {SLOT} where it goes, '
                "or start the line with '# ' if it is a title."
            )
        if template in templates:
            row.record_skip("duplicate")
        templates[template] = None
    return list(templates)
