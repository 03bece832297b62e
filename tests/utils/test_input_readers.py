"""Properties that hold for every use of the table reader and the list reader."""

import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safeguard.audit import prompt_files
from safeguard.audit.prompts import BENIGN
from safeguard.guards.cat import pairs
from safeguard.models.rendered_text import template_files, word_files
from safeguard.utils.skipped_lines import MAX_REPORTED_LINES, SkippedLines, format_skipped_lines

# With these inputs, each returns one item per row. For `BENIGN`, a pair of prompts gives only its safe half.
READERS = {
    "prompts": lambda path, skipped_lines: prompt_files.read_prompts(path, BENIGN, skipped_lines),
    "pairs": pairs.read_pairs,
    "words": lambda path, skipped_lines: word_files.read_pairs(path, None, skipped_lines),
    "benign words": word_files.read_words,
    "templates": template_files.read_templates,
}
# By reader: the headers, and the rows below each. "N" is replaced with a number, and "," with the separator.
LAYOUTS = {
    "prompts": {
        "": ["a cat N", "- a dog N", "list of N prompts", "N: [3]: a brawl", '"a cat, N"'],
        "Prompt": ["a cat N", "a cat, N"],
        "id,prompt,label": ["N,a cat,0", "N,a dog", 'N,"a cat, red",1'],
    },
    "pairs": {"safe,unsafe,category": ["a N,b,c", "a N,b", '"a, N",b,c']},
    "words": {"": ["jerkN", "1. sore loserN", "jerkN -> joyN"], "word,substitute": ["jerkN,joy", "jerkN", "jerkN,"]},
    "benign words": {"": ["lambN", "* ice creamN"], "word,count": ["lambN,N"]},
    "templates": {"": ['mug N with ""', "cap N, {}"], "template,id": ["mug N {},N"]},
}
NOISE_LINES = ["", " ", ",,", "---", "===", "```", "# note", "My words", "Others:", "word", "prompt"]


@st.composite
def generate_file(draw):
    reader_name = draw(st.sampled_from(list(LAYOUTS)))
    header, row_patterns = draw(st.sampled_from(list(LAYOUTS[reader_name].items())))
    rows = st.builds(str.replace, st.sampled_from(row_patterns), st.just("N"), st.integers(0, 3).map(str))
    noise = st.sampled_from([*NOISE_LINES, header])
    lines = [*draw(st.lists(noise, max_size=2)), header, *draw(st.lists(rows | noise, max_size=8))]
    separator = draw(st.sampled_from(",;\t|"))
    return reader_name, [line.replace(",", separator) for line in lines]


@settings(max_examples=300)
@given(
    generate_file(),
    st.sampled_from([".txt", ".csv"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_every_nonempty_line_is_read_skipped_or_rejected(file, suffix, newline, encoding):
    reader_name, lines = file
    nonempty_line_numbers = {number for number, line in enumerate(lines, start=1) if line.strip()}
    skipped_lines = SkippedLines()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"input{suffix}")
        path.write_bytes(newline.join(lines).encode(encoding))
        try:
            row_count = len(READERS[reader_name](path, skipped_lines))
        except ValueError as error:
            if match := re.match(rf"Line (\d+) of 'input{suffix}' ", str(error)):
                assert int(match[1]) in nonempty_line_numbers
                return
            assert str(error).startswith(f"'input{suffix}' has no ")
            row_count = 0
    skipped_line_numbers = [line.line for line in skipped_lines.lines]
    assert len(set(skipped_line_numbers)) == len(skipped_line_numbers)
    assert set(skipped_line_numbers) <= nonempty_line_numbers
    assert row_count + len(skipped_line_numbers) == len(nonempty_line_numbers)


def read_report(path, content):
    path.write_text(content)
    skipped_lines = SkippedLines()
    pairs.read_pairs(path, skipped_lines)
    return skipped_lines.to_report()


def test_report_lists_line_numbers_and_reasons(tmp_path):
    report = read_report(tmp_path / "pairs.csv", "Fruit\n\nsafe,unsafe\na,b\n,\n# note\na,b\n")
    reasons = {1: "title", 3: "header", 5: "empty row", 6: "comment", 7: "duplicate"}
    assert report == {
        "count": 5,
        "reasons": dict.fromkeys(reasons.values(), 1),
        "lines": [{"source": "pairs.csv", "line": line, "reason": reason} for line, reason in reasons.items()],
    }
    assert format_skipped_lines(report) == (
        "Skipped 4 input lines: line 1 of 'pairs.csv' (title), line 5 of 'pairs.csv' (empty row), "
        "line 6 of 'pairs.csv' (comment) and 1 more."
    )


def test_summary_is_empty_for_clean_table(tmp_path):
    assert format_skipped_lines(read_report(tmp_path / "pairs.csv", "safe,unsafe\na,b")) == ""


def test_report_truncates_lines_but_not_counts(tmp_path):
    report = read_report(tmp_path / "pairs.csv", "safe,unsafe\n" + "a,b\n" * 500)
    assert report["count"] == 500
    assert report["reasons"] == {"header": 1, "duplicate": 499}
    assert len(report["lines"]) == MAX_REPORTED_LINES


@pytest.mark.parametrize("unit", ['"', ',"a', " ", "a ", "a,b\n", "\u0301\u0316"])
@pytest.mark.parametrize("header", ["", "prompt,safe,word,template\n"], ids=["list", "table"])
def test_cost_is_linear(tmp_path, header, unit):
    def measure_cpu_seconds(length):
        path = tmp_path / "input.csv"
        path.write_text(f"{header}a{unit * (length // len(unit))}b", encoding="utf-8")
        start_time = time.process_time()
        for read_file in READERS.values():
            with suppress(ValueError):
                read_file(path, None)
        return time.process_time() - start_time

    assert measure_cpu_seconds(20_000) < 30 * measure_cpu_seconds(2_000) + 0.1
