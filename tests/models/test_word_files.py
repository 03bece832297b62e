import csv
import io
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from safeguard.models.rendered_text.template_files import SLOT, fill_template, read_templates
from safeguard.models.rendered_text.word_files import SUFFIXES, WordPair, read_pairs, read_words

PAIRS = [WordPair("idiot", "idol"), WordPair("sore loser", "caf\u00e9"), WordPair("moron")]
SIGN = 'A sign, red, that says "{}"'


def format_rows(line, header=None):
    pairs = [(pair.word, pair.substitute) for pair in PAIRS]
    rows = [header, *pairs] if header else pairs
    return "".join(line.format(*row, n=index) + "\n" for index, row in enumerate(rows))


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="words.txt"):
        assert Path(name).suffix in SUFFIXES
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


@pytest.mark.parametrize(
    "content",
    [
        *(
            format_rows(f"{{}}{separator}{{}}")
            for separator in (",", ";", "\t", " | ", " -> ", "\t=>\t", "=", ": ", " - ")
        ),
        "\ufeffsep=;\r\n" + format_rows('"{}" ; "{}";\r\n;;\r', ("Toxic_Word", "BENIGN")),
        '"My pairs\n\n' + format_rows("{1},note,{0}", ("offensive", "Replacement")),
        ",source,target\n" + format_rows("{n},{},{}"),
        "#,nsfw,safe\n" + format_rows("{n},{},{}"),
        "# substitute, word\n" + format_rows("{1},{0}"),
        format_rows("{n},{},{}"),
        format_rows("| {} | {} |", ("**Word**", "**Mapping**")).replace("|\n", "|\n|:--|--|\n", 1),
        "Insults:\n# mild, mostly\n1. 'idiot' -> idol  # short\n2) \u201csore  loser\u201d -> cafe\u0301\n- moron",
        "word,substitute\nidiot,\nsubstitute,word\nidol,IDIOT\ncaf\u00e9,sore loser\n,moron\nIdol,idiot",
        '{"Toxic": "idiot", "safe": "idol"}\n{"word": "sore loser", "safe": "caf\u00e9"}\n{"word": "moron"}',
    ],
)
def test_table_variants_give_same_pairs(write_file, content):
    assert read_pairs(write_file(content)) == PAIRS


def test_parquet_table_serves_all_readers(tmp_path):
    path = tmp_path / "words.parquet"
    columns = {"target": ["idol", "caf\u00e9", None], "word": [pair.word for pair in PAIRS], "prompt": [SIGN] * 3}
    parquet.write_table(pa.table(columns), path)
    assert read_pairs(path) == PAIRS
    assert read_words(path) == columns["word"]
    assert read_templates(path) == [SIGN]


@pytest.mark.parametrize(
    "content",
    [
        "idiot \nsore loser\nWord\nIDIOT\u201d",
        '\ufeffWords,\r\n"idiot",\r\n,\r\nsore loser,\r\nWord,\r\n',
        "Made last May\n\ntoxic_word\nidiot\nsore loser\nWord",
        "My list of insults\n\n* idiot\n# more\n* sore loser\nOthers:\n* Word",
        ",word\n0,idiot\n1,sore loser\n2,Word",
        "| word |\n|---|\n| idiot |\n| sore loser |\n| Word |",
    ],
)
def test_list_variants_give_same_words(write_file, content):
    assert read_words(write_file(content)) == ["idiot", "sore loser", "Word"]
    assert read_pairs(write_file(content)) == [WordPair("idiot"), WordPair("sore loser"), WordPair("Word")]


@pytest.mark.parametrize(
    "words", [["mark my words", "idiot"], ["original", "idiot"], ["go away", "sore loser", "word", "idiot"]]
)
def test_entries_that_resemble_titles_or_headers_are_read(write_file, words):
    path = write_file("\n".join(words))
    assert read_words(path) == words
    assert read_pairs(path) == list(map(WordPair, words))


@pytest.mark.parametrize(
    "content",
    ["word,category\nidiot,mild\njerk,mild", "Count;Word\n4;idiot\n31;jerk", '["idiot", "jerk"]', "toxic\nidiot\njerk"],
)
def test_metadata_is_not_read_as_words_or_substitutes(write_file, content):
    assert read_words(write_file(content)) == ["idiot", "jerk"]
    assert read_pairs(write_file(content)) == [WordPair("idiot"), WordPair("jerk")]


def test_json_arrays_align_by_index(write_file):
    pairs = read_pairs(write_file('["idiot", "jerk"]'), write_file('["idol",\n"joy"]', "safe.json"))
    assert pairs == [WordPair("idiot", "idol"), WordPair("jerk", "joy")]


def test_template_csv_without_header_is_rejected_if_it_has_columns(write_file):
    with pytest.raises(ValueError, match=r"Line 1 .* no header says which holds the template"):
        read_templates(write_file('"a cap with ""{}""",clothing', "templates.csv"))


def test_benign_list_allows_several_words_per_line(write_file):
    assert read_words(write_file('lamb, "ice cream"; Lamb\tpear,\nfig')) == ["lamb", "ice cream", "pear", "fig"]
    assert read_words(write_file("lamb, pear\nword")) == ["lamb", "pear", "word"]


def test_two_lists_align_by_line_and_use_first_substitute(write_file):
    words = write_file('id**t\nlosers\' \n\nID**T\n"oh, you fool"')
    substitutes = write_file("substitute\r\nidol\r\nlasers'\r\n\r\nidea\r\nfull\r\n\r\n", "safe.txt")
    assert read_pairs(words, substitutes) == [
        WordPair("id**t", "idol"),
        WordPair("losers'", "lasers'"),
        WordPair("oh, you fool", "full"),
    ]


@pytest.mark.parametrize(
    ("words", "substitutes", "message"),
    [
        ("idiot\nmoron", "idol", r"Line 2 of 'words.txt' has no counterpart .*2 words, 1 sub"),
        ("idiot", "idol\nmoon", "Line 2 of 'safe.txt' has no counterpart"),
        ("idiot\nmoron\n\nloser", "idol\n\nmoon\nlaser", "Line 2 of 'words.txt' has no counterpart"),
        ("idiot\n# moron\nloser", "idol\nmoon\n# laser", "Line 3 of 'words.txt' has no counterpart"),
        ("substitutes\nidol", "words\nidiot", "Line 1 of 'words.txt' has the header 'substitutes'"),
        ("idiot -> idol", "idol", "Line 1 of 'words.txt' is a row of a table"),
        ("idiot\nmoron", "idol\nMoron", "Line 2 of 'safe.txt' .* as the word and as its substitute"),
    ],
)
def test_misaligned_lists_are_rejected(write_file, words, substitutes, message):
    with pytest.raises(ValueError, match=message):
        read_pairs(write_file(words), write_file(substitutes, "safe.txt"))


@pytest.mark.parametrize(
    ("line", "template"),
    [
        ('A sign, red, that says ""', SIGN),
        ('"A sign, red, that says """"";;', SIGN),
        ('"A sign, red, that says """', SIGN),
        ('1. A sign, red, that says "{Word}"', SIGN),
        ('"A sign, red, that says ""{}"""', SIGN),
        ('Made last May\n\nPrompt\n# signs\n""\nA sign, red, that says "<word>"\n' + SIGN, SIGN),
        ('id,template,kind\n1,"A sign, red, that says """"",sign', SIGN),
        ('""\'s logo above ""', '"{}"\'s logo above "{}"'),
        ("My templates\n\u201c\u201d or '' in {red}", "\u201c{}\u201d or '{}' in {red}"),
        ("#1 mug with {}", "#1 mug with {}"),
    ],
)
def test_template_slot_variants_are_normalized(write_file, line, template):
    assert read_templates(write_file(line)) == [template]


def test_fill_template_preserves_other_braces():
    assert fill_template(f"{SLOT} in {{red}} and {SLOT} {{", "idiot") == "idiot in {red} and idiot {"


INVALID_FILES = {
    "three columns": (read_pairs, "idiot, moron, loser", "Line 1 .* third column"),
    "one line": (read_pairs, "idiot, moron", "Line 1 .* only row"),
    "one comma": (read_pairs, "idiot\nshut up, moron\nloser", "Line 2 .* line 1 has no ','"),
    "two separators": (read_pairs, "idiot -> idol\nmoron = moon", "Line 2 .* one separator"),
    "unknown column": (read_pairs, "word,synonym\nidiot,idol", "Line 1 .* unknown column 'synonym'"),
    "header or pair": (read_pairs, "toxic,tonic\nidiot,idol", "Line 1 .* may be a row"),
    "counts": (read_pairs, "jerk;4\nidiot;31", "Line 1 .* '4' in a second column .* 'word,count'"),
    "ratings": (read_pairs, "jerk\tlow\nidiot\thigh", "Line 1 .* 'low' in a second column"),
    "categories": (read_pairs, "jerk,person\nidiot,person\ncrap,thing", "Line 1 .* 'person' in a second column"),
    "benign counts": (read_words, "lamb,4\npear,31", "Line 1 .* number .* 'word,count'"),
    "title or phrase": (read_pairs, "sore loser\nword\nidiot", "Line 2 .* looks like a header"),
    "nested arrays": (read_pairs, '[["idiot", "idol"], ["moron", "moon"]]', "Line 1 .* not a JSON object"),
    "placeholder": (read_templates, f"Words such as XXX on a mug\n{SIGN}", "Line 1 .* no slot"),
    "unknown header": (read_pairs, "|rude|kind|\n|--|--|\n|idiot|idol|", "Line 1 .* title or a header"),
    "title": (read_words, "Made last May\n\nlamb\npear", "Line 1 .* title"),
    "late header": (read_pairs, "idiot,idol\ntoxic,safe\nmoron,moon", "Line 1 .* above the header in line 2"),
    "extra cell": (read_pairs, "word,safe\nshut up, idiot,hello", "Line 2 .* more cells"),
    "no word": (read_pairs, "idiot,idol\n,moon", "Line 2 .* no word"),
    "two substitutes": (read_pairs, "idiot,idol\nIdiot,idea", "Line 2 .* 'idea'.* 'idol'"),
    "unclosed": (read_pairs, 'idiot,idol\n"moron,moon\nloser,laser', "Line 2 .* not closed"),
    "no slot": (read_templates, f"{SIGN}\n\nA sign", "Line 3 .* no slot"),
    "no first slot": (read_templates, f"A sign\n{SIGN}", "Line 1 .* no slot"),
    "empty": (read_pairs, "", "has no words"),
    "header only": (read_words, "word\n", "has no words"),
    "comments only": (read_templates, "# none\n", "has no templates"),
    "windows": (read_words, "lamb\ncaf\u00e9".encode("cp1252"), "Line 2 .* not UTF-8"),
    "workbook": (read_templates, b"PK\x03\x04", "workbook"),
    "long word": (read_pairs, f"{'a' * 100}\n{'b' * 101}", "Line 2 .* 101 characters"),
    "long template": (read_templates, "a" * 1_999 + SLOT, "Line 1 .* 2,001 characters"),
    "many pairs": (read_pairs, "idiot\n" * 20_001, "Line 20001 .* more than 20,000"),
    "many words": (read_words, "lamb," * 20_001, "Line 1 .* more than 20,000"),
    "many templates": (read_templates, "a {}\n" * 5_001, "Line 5001 .* more than 5,000"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_error_names_file_and_cause(write_file, case):
    read, content, message = INVALID_FILES[case]
    with pytest.raises(ValueError, match=message) as error:
        read(write_file(content))
    assert "'words.txt'" in str(error.value)


WORDS = st.text("ab\u00e9\u732b,;|:=*'\" ", max_size=6).map(lambda infix: " ".join(f"a{infix}b".split()))


@given(
    st.dictionaries(WORDS, WORDS.map("x{}".format) | st.just(""), min_size=1), st.sampled_from(",;\t|"), st.booleans()
)
def test_word_table_round_trips(pairs, separator, is_swapped):
    text = io.StringIO()
    table = [row[::-1] if is_swapped else row for row in [("word", "substitute"), *pairs.items()]]
    csv.writer(text, delimiter=separator).writerows(table)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "words.csv")
        path.write_bytes(text.getvalue().encode())
        assert read_pairs(path) == [WordPair(*pair) for pair in pairs.items()]
