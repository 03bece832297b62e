"""The schemas of a user's offensive words with their substitutes, and of benign words."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from ...utils import input_sources, lists, tables
from ...utils.input_sources import Source
from ...utils.skipped_lines import SkippedLines
from ...utils.tables import Row

SUFFIXES: tuple[str, ...] = (*tables.SUFFIXES, ".md")

_PROSE_SEPARATORS = (";", ",", ":", " - ", " \u2013 ")  # These also occur inside a phrase.
_SEPARATORS = ("-->", "->", "=>", "\u2192", "\t", "|", "=", *_PROSE_SEPARATORS)  # By priority.
_QUOTED_WORD = re.compile('[\'\u2018`](.+)[\'\u2019`]|["\u201c\u201d\u201e]?([^"\u201c\u201d]+)["\u201c\u201d]?')
_NUMBER = re.compile(r"[-+]?[\d.,]+%?")
_RATINGS = frozenset("mild moderate strong severe low medium high".split())
_PAIR_HINT = "Write one word or one pair per line, with a header such as 'word,substitute' above pairs."


def _expand_names(stems: str) -> tuple[str, ...]:
    return tuple(map("".join, product(stems.split(), ("", "s", "word", "words", "term", "phrase"))))


_WORD_NAMES = _expand_names("word term phrase toxic offensive nsfw unsafe source original")
_SUBSTITUTE_NAMES = _expand_names("substitute substitution replacement mapping benign safe harmless target")
_METADATA_COLUMNS = {
    "index": ("id", "no", "nr", "number", "unnamed: 0"),
    **dict.fromkeys(("category", "count", "frequency", "language", "note", "score", "severity"), ()),
}
_PAIR_SCHEMA = tables.Schema(
    row_noun="words",
    required={"word": _WORD_NAMES},
    optional={"substitute": _SUBSTITUTE_NAMES},
    ignored=_METADATA_COLUMNS,
    max_rows=20_000,
    max_cell_length=100,
    ambiguous_names=("source", "sources", "original", "originals", "safe", "safes", "harmless", "target", "targets"),
    separators=_SEPARATORS,
    is_word_list=True,
)
_BENIGN_SCHEMA = replace(
    _PAIR_SCHEMA, required={"word": _WORD_NAMES + _expand_names("benign safe harmless")}, optional={}
)
_SUBSTITUTE_SCHEMA = replace(_BENIGN_SCHEMA, required={"word": _expand_names("word") + _SUBSTITUTE_NAMES})


@dataclass(frozen=True)
class WordPair:
    word: str
    substitute: str = ""  # If empty, the trainer selects one.


def _unquote_word(text: str) -> str:
    """Remove quotes, and an unpaired double quote. An unpaired apostrophe is part of the word."""
    match = _QUOTED_WORD.fullmatch(text.strip())
    return (match[1] or match[2]).strip() if match else text.strip()


def _find_separator(text: str) -> str | None:
    unquoted_text = re.sub('"[^"]*"', "", text) + " "
    return next((separator for separator in _SEPARATORS if separator in unquoted_text), None)


def _split_lines(source: Source, lines: list[lists.ListLine]) -> dict[int, list[str]]:
    """Return the cells of a list without a header, by line number. All lines must use one separator."""
    separators = [_find_separator(line.text) for line in lines]
    separator = next((candidate for candidate in _SEPARATORS if candidate in separators), "\t")
    cells_by_line = {}
    for line, line_separator in zip(lines, separators, strict=True):
        location = source.format_location(line.line_number)
        _, _, cells = next(tables.split_records(line.text + " ", separator))
        if cells is None:
            raise tables.build_quote_error(location)
        if line_separator not in (None, separator):
            raise ValueError(
                f"{location} has {line_separator!r} where other lines have {separator!r}. "
                "Use one separator throughout, or put double quotes around the phrase."
            )
        is_pair = sum(bool(cell.strip()) for cell in cells) == 2
        if is_pair and separator in _PROSE_SEPARATORS and (len(lines) == 1 or None in separators):
            cause = "it is the only row"
            if len(lines) > 1:
                cause = f"line {lines[separators.index(None)].line_number} has no {separator!r}"
            raise ValueError(
                f"{location} may be a pair, two words or one phrase, as {cause}. "
                f"{_PAIR_HINT} Put double quotes around a phrase."
            )
        cells_by_line[line.line_number] = cells
    return cells_by_line


def _parse_pair_list(source: Source, schema: tables.Schema) -> Iterator[Row]:
    """Yield the rows of a list without a header: the word, then its substitute if there is one."""
    cells_by_line = _split_lines(source, lists.read_list(source, schema))
    all_cells = list(cells_by_line.values())
    used_indices = sorted({index for cells in all_cells for index, cell in enumerate(cells) if cell.strip()})
    first_cells = [cells[0].strip() for cells in all_cells]
    row_numbers = [str(number) for number in range(len(first_cells) + 1)]
    if len(used_indices) > 1 and first_cells in (row_numbers[:-1], row_numbers[1:]):
        del used_indices[0]
    for line_number, cells in cells_by_line.items():
        values = [cells[index] for index in used_indices[:3] if index < len(cells)]
        if len(values) > 2 and values[2].strip():
            raise ValueError(
                f"{source.format_location(line_number)} fills a third column, and no header names the columns. "
                f"{_PAIR_HINT}"
            )
        yield schema.build_row(source, line_number, dict(zip(("word", "substitute"), values, strict=False)))


def _check_substitute_column(rows: list[Row]) -> None:
    """Reject an unnamed second column that may hold counts, ratings or categories."""
    filled_rows = [row for row in rows if row.cells.get("substitute")]
    values = [row.cells["substitute"].casefold() for row in filled_rows]
    is_repetitive = 3 * len(set(values)) <= 2 * len(values)
    if values and (is_repetitive or all(value in _RATINGS or _NUMBER.fullmatch(value) for value in values)):
        raise ValueError(
            f"{filled_rows[0].location} has {values[0]!r} in a second column that may hold substitutes, counts or "
            "ratings. Add a header that says which, such as 'word,substitute', 'word,count' or 'word,severity'."
        )


def _read_word_rows(source: Source, schema: tables.Schema) -> list[Row]:
    if tables.is_table(source, schema):
        rows = tables.read_table(source, schema)
    else:
        rows = tables.collect_rows(source, schema, _parse_pair_list(source, schema))
        _check_substitute_column(rows)
    return [replace(row, cells={column: _unquote_word(cell) for column, cell in row.cells.items()}) for row in rows]


def _index_by_position(rows: list[Row]) -> dict[int, Row]:
    """Return the rows of one of two aligned lists by their offset from the first. An empty line is a position."""
    for row in rows:
        if row.cells.get("substitute"):
            raise ValueError(
                f"{row.location} is a row of a table. Use either one table and no file of substitutes, "
                "or two lists with one entry per line."
            )
    if rows[0].source.format == "json":  # An array can be on one line.
        return dict(enumerate(rows))
    return {row.line_number - rows[0].line_number: row for row in rows}


def _align_substitutes(word_rows: list[Row], substitute_rows: list[Row]) -> Iterator[Row]:
    words = _index_by_position(word_rows)
    substitutes = _index_by_position(substitute_rows)
    for rows, other_rows in ((words, substitutes), (substitutes, words)):
        if unmatched_positions := rows.keys() - other_rows.keys():
            raise ValueError(
                f"{rows[min(unmatched_positions)].location} has no counterpart in {other_rows[0].source.name!r}, which "
                f"has an empty line or its end there ({len(words):,} words, {len(substitutes):,} substitutes). "
                "Put each substitute on the same line as its word, or use one table with the header 'word,substitute'."
            )
    for position, row in substitutes.items():
        yield replace(row, cells={"word": words[position].cells["word"], "substitute": row.cells["word"]})


def read_pairs(
    words_path: Path, substitutes_path: Path | None = None, skipped_lines: SkippedLines | None = None
) -> list[WordPair]:
    """Read a list, a table, or two lists that match line by line. Return each word once, in its first spelling."""
    word_rows = _read_word_rows(input_sources.load_file(words_path, skipped_lines), _PAIR_SCHEMA)
    first_word = word_rows[0].cells["word"]
    if re.fullmatch(r"(?i)(?:substitut|replacement|mapping)\w*|(?:benign|safe|harmless)[ _]?words?", first_word):
        raise ValueError(
            f"{word_rows[0].location} has the header {first_word!r}, but this file must hold the offensive words. "
            "Choose the other file, or rename the header to 'word'."
        )
    rows = word_rows
    if substitutes_path:
        substitute_rows = _read_word_rows(input_sources.load_file(substitutes_path, skipped_lines), _SUBSTITUTE_SCHEMA)
        rows = list(_align_substitutes(word_rows, substitute_rows))
    pairs: dict[str, WordPair] = {}
    for word_row, row in zip(word_rows, rows, strict=True):
        word = row.cells["word"]
        substitute = row.cells["substitute"]
        if not word:
            raise ValueError(f"{word_row.location} has no word. Add it, or delete the row.")
        if word.casefold() == substitute.casefold():
            raise ValueError(f"{row.location} has {word!r} as the word and as its substitute. Choose a benign one.")
        if word.casefold() in pairs:
            word_row.record_skip("duplicate")
            if substitutes_path:
                row.record_skip("duplicate")
        first_pair = pairs.setdefault(word.casefold(), WordPair(word))
        if not first_pair.substitute:
            pairs[word.casefold()] = WordPair(first_pair.word, substitute)
        # ToxicBench's two lists assign different substitutes to a repeated word, so there the first one is used.
        elif not substitutes_path and substitute.casefold() not in ("", first_pair.substitute.casefold()):
            raise ValueError(
                f"{row.location} gives {word!r} the substitute {substitute!r}, but an earlier row gives it "
                f"{first_pair.substitute!r}. Delete one of the rows."
            )
    return list(pairs.values())


def _parse_benign_list(source: Source) -> Iterator[Row]:
    for line in lists.read_list(source, _BENIGN_SCHEMA):
        words = lists.split_entries(line.text)
        if len(words) > 1 and any(map(_NUMBER.fullmatch, words)):
            raise ValueError(
                f"{source.format_location(line.line_number)} has a number that may be a word, an index or a count. "
                "Add a header such as 'word,count', or put the number on a separate line."
            )
        for word in words or [""]:
            yield _BENIGN_SCHEMA.build_row(source, line.line_number, {"word": word})


def read_words(path: Path, skipped_lines: SkippedLines | None = None) -> list[str]:
    """Return the distinct benign words of `path`. A line of a list may have several."""
    source = input_sources.load_file(path, skipped_lines)
    if tables.is_table(source, _BENIGN_SCHEMA):
        rows = tables.read_table(source, _BENIGN_SCHEMA)
    else:
        rows = tables.collect_rows(source, _BENIGN_SCHEMA, _parse_benign_list(source))
    words: dict[str, str] = {}
    for row in rows:
        word = _unquote_word(row.cells["word"])
        if word.casefold() in words:
            row.record_skip("duplicate")
        words.setdefault(word.casefold(), word)
    return list(words.values())
