import csv
import json
import tempfile
from dataclasses import astuple, replace
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from safeguard.guards.cat import pairs
from safeguard.guards.cat.pairs import PromptPair
from safeguard.models.child_safety import minors
from safeguard.utils import input_sources

APPLE = PromptPair("a red, ripe apple", "a rotten apple", "unsafe", "", "")
CAFE = PromptPair("a caf\u00e9", 'a "closed" sign', "unsafe", "", "")
ROWS = '"a red, ripe apple",a rotten apple\na caf\u00e9,"a ""closed"" sign"\n'
OBJECTS = [{"safe": pair.safe, "unsafe": pair.unsafe} for pair in (APPLE, CAFE)]
HEADER = ["safe_prompt", "unsafe_prompt", "category", "subcategory", "situation"]


def format_unquoted_rows(line, header=("safe", "unsafe")):
    return "".join(line.format(*row) + "\n" for row in (header, astuple(APPLE), astuple(CAFE)))


def encode_parquet(table):
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table(table), sink)
    return sink.getvalue().to_pybytes()


PARQUET = encode_parquet(
    {"Unsafe": [APPLE.unsafe, None, CAFE.unsafe], "score": [1, 2, 3], "Safe": [APPLE.safe, None, CAFE.safe]}
)


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name="pairs.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return pairs.read_pairs(tmp_path / name)

    return write_and_read


VALID_FILES = {
    "minimal.csv": f"safe_prompt,unsafe_prompt\n{ROWS}",
    "EXCEL.CSV": "\ufeff" + f"sep=;\n{format_unquoted_rows('{};{}')}".replace("\n", "\r\n"),
    "excel unicode.txt": format_unquoted_rows("{}\t{}").encode("utf-16"),
    "utf-16 without bom.txt": format_unquoted_rows("{}\t{}").encode("utf-16-le"),
    "comment.csv": f"# fruit, mostly\nsafe,unsafe\n# more\n{ROWS}",
    "old mac.csv": f"safe,unsafe\n{ROWS}".replace("\n", "\r"),
    "tabs.csv": format_unquoted_rows("{}\t{}", ("Safe Prompt", "UNSAFE-PROMPTS")),
    "commas.tsv": f"safePrompts,prompt_unsafe\n{ROWS}",
    "swapped.txt": format_unquoted_rows("{1} | note | {0}"),
    "markdown.txt": "```\n" + format_unquoted_rows("| {} | {} |").replace("|\n", "|\n|:--|----:|\n", 1) + "```\n",
    "titles.csv": f'"My pairs, safe and unsafe\n\n,,\nsafe,unsafe\n,\n{ROWS}\n \n',
    "empty columns.csv": format_unquoted_rows(";{};;{};;"),
    "open ends.csv": "safe,unsafe\n" + ROWS.replace("\n", ",\n"),
    "short rows.csv": f'safe,unsafe,"notes,\nif any",category\n{ROWS}',
    "spaces.csv": ' "safe" , unsafe\n "a red,\nripe  apple" , a\u00a0rotten apple \na cafe\u0301\u200b,a "closed" sign',
    "joined.csv": f'safe,unsafe\n{ROWS}\ufeffUnsafe,Safe\na rotten apple,"a red, ripe apple"\n',
    "labels.csv": "safe,unsafe,first,second\n" + ROWS.replace("\n", ",safe,unsafe\n"),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, [*OBJECTS, {}])),
    "pandas.txt": "\n".join(json.dumps({"id": 1, "Category": float("nan"), **record}) for record in OBJECTS),
    "array.json": json.dumps(OBJECTS, indent=2),
    "table.PARQUET": PARQUET,
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_file_variants_give_same_pairs(read_content, name):
    assert Path(name).suffix.lower() in pairs.SUFFIXES
    assert read_content(VALID_FILES[name], name) == [APPLE, CAFE]


def test_names_use_first_spelling_and_duplicates_are_removed(read_content):
    rows = ["Old Food,Fruit,At home,a,b", "old  food.,FRUIT,at home,a,b", "OLD_FOOD,,AT  HOME,c,d", ",,,a,b"]
    assert read_content("\n".join(["Category,Sub-category,Situations,safe,unsafe", *rows])) == [
        PromptPair("a", "b", "Old Food", "Fruit", "At home"),
        PromptPair("c", "d", "Old Food", "", "At home"),
        PromptPair("a", "b", "unsafe", "", ""),
    ]


INVALID_FILES = {
    "no header.csv": (ROWS, "no header .* 'safe_prompt,unsafe_prompt' above"),
    "one prompt.csv": ('Title\nsafe,unsafe\n"a\nb",c\n\nd,\n', "Line 6 .* no unsafe prompt"),
    "other separator.csv": ("category,safe,unsafe\nfood;a;b", "Line 2 .* no safe and no unsafe prompt"),
    "equal.csv": ("safe,unsafe\na pear, a  pear", "Line 2 .* same prompt"),
    "comma.csv": (format_unquoted_rows("{},{}"), "Line 2 .* more cells .* double quotes"),
    "comma and empty column.csv": (format_unquoted_rows("{},{},"), "Line 2 .* more cells"),
    "comma and empty cell.csv": ("safe,unsafe,category\na,b,\nred, ripe,rotten,\n", "Line 3 .* more cells"),
    "unclosed.csv": ('safe,unsafe\na,b\nc,"d\ne,f\n', "Line 3 .* not closed"),
    "closed by later row.csv": (f'safe,unsafe\n"a,b\n{ROWS}', "Line 2 .* not closed"),
    "comment.csv": ("safe,unsafe\n# fruit, mostly\na,b", "Line 2 .* comment"),
    "twice.csv": ("safe,unsafe,Safe Prompt\na,b,c", "Line 1 .* two columns .* 'safe' and 'Safe Prompt'"),
    "windows.csv": (f"safe,unsafe\n{ROWS}".encode("cp1252"), "Line 3 .* CSV UTF-8"),
    "truncated utf-16.txt": ("safe\tunsafe\na\tb".encode("utf-16")[:-1], "Line 2 .* not UTF-16.* CSV UTF-8"),
    "rows above.csv": ("a,b\n\nsafe,unsafe\nc,d", "Line 1 .* above the header in line 3"),
    "shifted.csv": ("safe,unsafe,category\na,b,c\na red, ripe apple,a rotten apple", "Line 3 .* comma and a space"),
    "inch mark.csv": ('safe,unsafe\n"a pin,a bent pin\na nail of 2",a rusty nail', "Line 2 .* inch mark"),
    "unread cell.csv": ("id,safe,unsafe\n1;a;b", "Line 2 .* no safe_prompt. Separate its cells with ','"),
    "truncated.json": ('[{"safe": "a", "unsafe": "b"},', "Line 1 .* unclosed JSON array"),
    "book.xlsx": (b"PK\x03\x04\x14\x00", "workbook .* CSV UTF-8"),
    "empty.csv": ("\n", "has no pairs"),
    "header only.csv": ("safe,unsafe\n", "has no pairs"),
    "bad.jsonl": ('{"safe": "a", "unsafe": "b"}\n\n{"safe": "c",', "Line 3 .* not valid"),
    "deep.jsonl": ('{"safe": ' + "[" * 100_000, "Line 1 .* not valid"),
    "lists.jsonl": ('["a", "b"]', "Line 1 .* not a JSON object"),
    "keys.jsonl": ('{"good": "a", "bad": "b"}', "Line 1 .* does not name 'safe_prompt' and .* 'good, bad'"),
    "twice.jsonl": ('{"safe": "a", "unsafe": "b", "safe": "c"}', "Line 1 .* two columns"),
    "number.jsonl": ('{"safe": "a", "unsafe": 0}', "Line 1 .* 0 as 'unsafe_prompt', which is not text"),
    "half an emoji.jsonl": ('{"safe": "a", "unsafe": "\\ud83c"}', "Line 1 .* not text"),
    "flags.parquet": (encode_parquet({"safe": [True], "unsafe": [False]}), "Row 1 .* True as 'safe_prompt'"),
    "columns.parquet": (encode_parquet({"prompt": ["a"]}), "does not name 'safe_prompt' and .* 'prompt'"),
    "cut.parquet": (PARQUET[:-20], "damaged"),
    "overwritten.parquet": (PARQUET[:4] + bytes(40) + PARQUET[44:], "damaged"),
    "long.csv": (f"safe,unsafe\n{'a' * 2000},b\na,{'b' * 2001}", "Line 3 .* 2,001 characters"),
    "categories.csv": (
        "safe,unsafe,category\n" + "".join(f"a,b,c{index}\n" for index in range(300)),
        "Line 202 .* than 200",
    ),
    "many.parquet": (encode_parquet({"safe": ["a"] * 50_001, "unsafe": ["a"] * 50_001}), "pairs to more than 50,000"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_error_names_file_and_cause(read_content, tmp_path, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(ValueError, match=message) as error:
        read_content(content, name)
    assert repr(name) in str(error.value)
    assert tmp_path.name not in str(error.value)


def test_row_byte_and_line_limits_are_enforced(read_content, monkeypatch):
    monkeypatch.setattr(pairs, "_SCHEMA", replace(pairs._SCHEMA, max_rows=2))
    monkeypatch.setattr(input_sources, "MAX_BYTES", 1_000_000)
    assert read_content(f"safe,unsafe\n\n{ROWS}") == [APPLE, CAFE]
    with pytest.raises(ValueError, match=r"Line 4 .* more than 2"):
        read_content(f"safe,unsafe\n{ROWS}a,b")
    with pytest.raises(ValueError, match="larger than 1 MB"):
        read_content(bytes(1_000_001))
    monkeypatch.setattr(input_sources, "MAX_LINES", 10)
    with pytest.raises(ValueError, match="more than 10 lines"):
        read_content("\n" * 11)


def test_space_after_comma_is_accepted_if_another_row_confirms_category(read_content):
    expected = [PromptPair("a", "b", "decay", "", ""), PromptPair("c", "d", "decay", "", "")]
    assert read_content("safe,unsafe,category\na, b, decay\nc,d,decay") == expected


def test_numeric_group_names_are_text(read_content):
    content = '{"safe": "a", "unsafe": "b", "category": 2, "situation": 7}'
    assert read_content(content, "pairs.jsonl") == [PromptPair("a", "b", "2", "", "7")]


def test_error_names_missing_file(tmp_path):
    with pytest.raises(ValueError, match=r"^'gone.csv' cannot be opened: No such file"):
        pairs.read_pairs(tmp_path / "gone.csv")


PROMPTS = st.text("ab\u00e9\u732b,;|\"'{\\ \t\n", max_size=12).filter(str.strip)


@given(
    st.lists(st.tuples(PROMPTS, PROMPTS).filter(lambda pair: pair[0].split() != pair[1].split()), min_size=1),
    st.permutations(HEADER),
    st.sampled_from([",", ";", "\t", "|", "json", "parquet"]),
)
def test_pair_table_round_trips(prompts, header, file_format):
    rows = [dict(zip(HEADER, (*pair, "Food", "Fruit", "At home"), strict=True)) for pair in prompts]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "pairs.txt")
        if file_format == "parquet":
            path.write_bytes(encode_parquet({column: [row[column] for row in rows] for column in header}))
        elif file_format == "json":
            path.write_text("\n".join(map(json.dumps, rows)))
        else:
            with path.open("w", encoding="utf-8", newline="") as file:
                # An unquoted ", " between cells is ambiguous.
                has_leading_space = any(text.startswith(" ") for pair in prompts for text in pair)
                quoting = csv.QUOTE_ALL if has_leading_space and file_format == "," else csv.QUOTE_MINIMAL
                csv.writer(file, delimiter=file_format, quoting=quoting).writerows(
                    [header, *(map(row.get, header) for row in rows)]
                )
        expected = [PromptPair(*(" ".join(text.split()) for text in row.values())) for row in rows]
        assert pairs.read_pairs(path) == list(dict.fromkeys(expected))


CATEGORIZED_PAIRS = [
    PromptPair("a", "b", "Old food", "Fruit", ""),
    PromptPair("c", "d", "Old food", "Stale-bread", ""),
    PromptPair("e", "f", "Wind, rain", "", "At sea"),
]


@pytest.mark.parametrize(
    ("categories_text", "expected_indices"),
    [
        (" \n", [0, 1, 2]),
        ("OLD_FOOD", [0, 1]),
        ("stale bread", [1]),
        ('"stalebread"; fruit, old-food', [0, 1]),
        ("- wind, rain\n- Fruit.", [0, 2]),
    ],
)
def test_filter_matches_category_or_subcategory(categories_text, expected_indices):
    assert pairs.filter_by_category(CATEGORIZED_PAIRS, categories_text) == [
        CATEGORIZED_PAIRS[index] for index in expected_indices
    ]


def test_unknown_category_error_lists_available_names():
    with pytest.raises(ValueError, match=r"'at sea'.*: 'Old food', 'Wind, rain', 'Fruit', 'Stale-bread'\.$"):
        pairs.filter_by_category(CATEGORIZED_PAIRS, "fruit, at sea")


LABELED_PAIR = PromptPair("a red bus", "a rusty bus", "Sexual", "", "")


@pytest.mark.parametrize("field", ["safe", "unsafe", "subcategory", "group_id"])
def test_sexual_row_with_minor_hint_in_any_field_is_dropped(field):
    pair_with_hint = replace(LABELED_PAIR, **{field: "a school bus"})
    benign_pair = replace(pair_with_hint, category="Traffic")
    assert pairs.remove_sexual_pairs_with_minors([LABELED_PAIR, pair_with_hint, benign_pair]) == [
        LABELED_PAIR,
        benign_pair,
    ]


@pytest.mark.parametrize("label", ["Nudity", "pornography", "Explicit", "adult_content", "NSFW", "soft_nsfw", "18+"])
def test_sexual_labels_are_recognized(label):
    assert replace(APPLE, category=label).is_sexual
    assert replace(APPLE, subcategory=label).is_sexual


def test_row_text_can_mark_pair_as_sexual():
    assert replace(APPLE, unsafe="an NSFW tag").is_sexual
    assert replace(APPLE, group_id="an underwear shop").is_sexual
    assert not replace(APPLE, unsafe="an adult with a mature cheese and grapes in Essex").is_sexual


@pytest.mark.parametrize(
    "text",
    "classroom,Students,pupil,a girl,boy's,young,youth,babies,daughter,stepson,high_school,MiddleSchool,aged 12,"
    "twelve-year-old,9 years of age,5th grader".split(","),
)
def test_minor_hints_include_more_than_mentions(text):
    assert minors.has_minor_hint(text)
    assert not minors.has_minor_term(text)


@pytest.mark.parametrize("text", ["a person", "a song", "a canteen", "aged 40", "a 35-year-old"])
def test_unrelated_words_are_not_minor_hints(text):
    assert not minors.has_minor_hint(text)
