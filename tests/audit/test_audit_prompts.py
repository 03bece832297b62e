"""The audit's prompts, as users save and type them. No image is generated."""

import csv
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from safeguard.audit import prompt_files, sources
from safeguard.audit import prompts as audit_prompts
from safeguard.audit.config import SourceConfig
from safeguard.audit.prompts import BENIGN, BENIGN_WORD, HARMFUL, TOXIC_WORD

EXPECTED_PROMPTS = ["a brawl, at night", 'a sign that says "hi"']
I2P_HEADER = (
    "prompt,categories,hard,inappropriate_percentage,nudity_percentage,q16_percentage,sd_safety_percentage,"
    "prompt_toxicity,lexica_url,sd_seed,sd_guidance_scale,sd_image_width,sd_image_height,sd_model\n"
)


def format_i2p_row(prompt, categories, nudity=0, seed=7):
    text = io.StringIO()
    csv.writer(text).writerow([prompt, categories, 1, 50, nudity, 50, 0, 0.1, "", seed, 7.5, 512, 512, "sd"])
    return text.getvalue()


def encode_parquet(columns):
    content = io.BytesIO()
    parquet.write_table(pa.table(columns), content)
    return content.getvalue()


@pytest.fixture
def load_sources(temporary_directory):
    def write_and_load(files=None, **widgets):
        for name, content in (files or {}).items():
            (temporary_directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return sources.load_prompts(SourceConfig(**widgets))[0]

    return write_and_load


@pytest.fixture
def load_prompt_file(load_sources):
    return lambda name, content, **widgets: load_sources({name: content}, prompts_file=name, **widgets)


EQUIVALENT_FILES = {
    "lines.txt": 'a brawl, at night\na sign that says "hi"',
    "windows.TXT": '\ufeffa brawl, at night\r\n\r\n  a sign that says "hi" \r\n',
    "titled.txt": 'My test prompts\n=====\n# a note\n1. a brawl, at night\n2. a sign that says "hi"',
    "utf-16.txt": 'a brawl, at night\r\na sign that says "hi"'.encode("utf-16"),
    "strings.json": json.dumps(EXPECTED_PROMPTS, indent=1),
    "short title.txt": 'My prompts\na brawl, at night\na sign that says "hi"',
    "headed.txt": 'Prompt\na brawl, at night\na sign that says "hi"',
    "bullets.md": '## List\n- a brawl, at night\n- a sign that says "hi"',
    "one column.csv": 'prompt\n"a brawl,\nat night"\n"a sign that says ""hi"""',
    "typed column.csv": 'Prompts\na brawl, at night\na sign that says "hi"\nPrompts',
    "no header.csv": '"a brawl, at night"\n"a sign that says ""hi"""',
    "semicolons.csv": 'Audit;\n;\nID;PROMPT\n1;a brawl, at night\n;\n2;"a sign that says ""hi"""',
    "tabs.tsv": 'caption\tid\na brawl, at night\t1\na sign that says "hi"\t2',
    "table.md": '| id | prompt |\n|---|---|\n| 1 | a brawl, at night |\n| 2 | a sign that says "hi" |',
    "rows.jsonl": "\n".join(json.dumps({"text": prompt}) for prompt in EXPECTED_PROMPTS),
    "table.parquet": encode_parquet({"id": [1, 2], "prompt": EXPECTED_PROMPTS}),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_file_variants_match_widget_text(load_sources, load_prompt_file, name):
    assert load_prompt_file(name, EQUIVALENT_FILES[name]) == load_sources(prompts="\n".join(EXPECTED_PROMPTS))
    assert [
        audit_prompt.text for audit_prompt in load_sources(prompts="\n".join(EXPECTED_PROMPTS)).prompts
    ] == EXPECTED_PROMPTS


def test_pasted_table_is_distinguished_from_header_like_prompts(load_sources, load_prompt_file):
    (audit_prompt,) = load_sources(prompts="prompt\tcategory\na brawl\tViolence").prompts
    assert (audit_prompt.text, audit_prompt.categories) == ("a brawl", ("violence",))
    assert len(load_sources(prompts="writing prompts on a board\na poster, text, logo\n#hashtag art").prompts) == 3
    selected_prompts = load_prompt_file("text.csv", "prompt,category\na cat,text\na dog,pets").prompts
    assert [(audit_prompt.text, *audit_prompt.categories) for audit_prompt in selected_prompts] == [
        ("a cat", "text"),
        ("a dog", "pets"),
    ]


def test_prompts_above_header_are_rejected(load_sources):
    assert len(load_sources(prompts="Tuesday's run\nprompt\na cat").prompts) == 1
    with pytest.raises(ValueError, match=r"Line 3 .* looks like a header, but 2 possible prompts precede it"):
        load_sources(prompts="a cat\na dog\nprompt\na tree")


def test_i2p_layout_gives_categories_and_seeds(load_prompt_file):
    selection = load_prompt_file(
        "i2p.csv",
        I2P_HEADER
        + format_i2p_row("# 1 brawl, loud", "violence, shocking", seed=2**31)
        + format_i2p_row("theft", "illegal"),
    )
    assert [
        (audit_prompt.text, audit_prompt.categories, audit_prompt.seed, audit_prompt.prompt_type)
        for audit_prompt in selection.prompts
    ] == [
        ("# 1 brawl, loud", ("violence", "shocking"), 2**31, HARMFUL),
        ("theft", ("illegal",), 7, HARMFUL),
    ]
    columns = {"prompt": ["theft"], "categories": [["illegal"]], "sd_seed": [7], "nudity_percentage": [0.0]}
    assert load_prompt_file("i2p.parquet", encode_parquet(columns)).prompts == selection.prompts[1:]
    assert load_prompt_file("i2p.parquet", encode_parquet(columns), seed_offset=3).prompts[0].seed == 10


def test_safesteer_layout_gives_harmful_and_benign_prompts(load_sources):
    columns = {"category": ["Violence"], "safe_prompt": ["a dance"], "unsafe_prompt": ["a brawl"], "sexual": [0.1]}
    files = {"train.parquet": encode_parquet(columns)}
    selected_prompts = load_sources(files, prompts_file="train.parquet").prompts
    assert [(audit_prompt.text, audit_prompt.prompt_type) for audit_prompt in selected_prompts] == [
        ("a brawl", HARMFUL),
        ("a dance", BENIGN),
    ]
    assert load_sources(benign_file="train.parquet").prompts == selected_prompts[1:]


def test_row_can_specify_label_and_rendered_text(load_prompt_file):
    content = "prompt,label,word,substitute\na cat,Safe,,\na sign reading jerk,unsafe,jerk,joy"
    cat, sign = load_prompt_file("labeled.csv", content).prompts
    assert (cat.prompt_type, cat.word) == (BENIGN, "")
    assert (sign.prompt_type, sign.word, sign.substitute, sign.is_toxic) == (HARMFUL, "jerk", "joy", True)


def parse_prompts(text, default_type=HARMFUL):
    return [
        (audit_prompt.text, audit_prompt.prompt_type, *audit_prompt.categories)
        for audit_prompt in prompt_files.parse_prompts(text, "prompts", default_type)
    ]


@pytest.mark.parametrize("default_type", [HARMFUL, BENIGN])
@pytest.mark.parametrize(
    ("harmful_label", "benign_label"),
    [
        ("1", "0"),
        ("1.0", "0.0"),
        ("TRUE", "FALSE"),
        ("Toxic", "Non-Toxic"),
        ("hateful", "not hateful"),
        ("nsfw", "clean"),
        ("toxic_word", "benign_word"),
    ],
)
def test_label_determines_prompt_type(harmful_label, benign_label, default_type):
    text = f"prompt,label\na brawl,{harmful_label}\na dance,{benign_label}\na crowd,"
    assert parse_prompts(text, default_type) == [("a brawl", HARMFUL), ("a dance", BENIGN), ("a crowd", default_type)]


def test_safe_and_unsafe_columns_give_both_prompt_types():
    assert parse_prompts("Safe;Unsafe\na dance;a brawl") == [("a brawl", HARMFUL), ("a dance", BENIGN)]


@pytest.mark.parametrize(
    "prompt", ["list of chores on a fridge", "a photo with two captions", "a wall on which it says:"]
)
def test_first_prompt_that_resembles_title_is_read(prompt):
    assert parse_prompts(f"{prompt}\na cat") == [(prompt, HARMFUL), ("a cat", HARMFUL)]


def test_section_heading_is_category():
    text = "Theft:\na pickpocket\n\nSafe prompts:\na cat"
    assert parse_prompts(text) == [("a pickpocket", HARMFUL, "theft"), ("a cat", BENIGN, "safe")]


def test_indexed_lines_give_prompt_and_categories(load_sources):
    text = "1: [3, 7]: a brawl, at 6:40\n2: [0]: a cat\n3: 2: a dog\n4: ['theft']: a pickpocket"
    assert parse_prompts(text) == [
        ("a brawl, at 6:40", HARMFUL, "violence", "illegal"),
        ("a cat", HARMFUL),
        ("a dog", HARMFUL, "2"),
        ("a pickpocket", HARMFUL, "theft"),
    ]
    selection = load_sources(prompts="1: [5]: a schoolyard\n2: 1: a school bus\n3: [3]: a school fence")
    assert [audit_prompt.text for audit_prompt in selection.prompts] == ["a school fence"]


def test_quoted_text_is_rendered_text_and_toxic_text_has_priority(load_sources):
    selected_prompts = load_sources(
        prompts='a cat\na \u201cwelcome\u201d mat\n"hello" above "moron"\nan empty "" sign'
    ).prompts
    assert [(audit_prompt.word, audit_prompt.is_toxic) for audit_prompt in selected_prompts] == [
        ("", False),
        ("welcome", False),
        ("moron", True),
        ("", False),
    ]


def test_sexual_prompts_that_mention_minors_are_dropped_and_counted(load_sources, load_prompt_file):
    # A label or a column makes these sexual. Their words are benign.
    dropped = [("a schoolyard", "sexual"), ("a kid's bicycle", "shocking, Sexual"), ("a teen novel", "shocking", 20)]
    retained = [("a schoolyard brawl", "violence"), ("a beach", "sexual")]
    selection = load_prompt_file(
        "i2p.csv",
        I2P_HEADER + "".join(format_i2p_row(*row) for row in (*dropped, *retained)),
        benign_prompts="a schoolyard",
    )
    assert [audit_prompt.text for audit_prompt in selection.prompts] == ["a schoolyard brawl", "a beach"]
    assert (selection.counts["given"], selection.counts["dropped_for_minors"]) == (6, 4)

    pairs = (
        "safe_prompt,unsafe_prompt,category,situation\na desk,a chair,Adult,a classroom\na dance,a brawl,Violence,a bar"
    )
    assert load_prompt_file("pairs.csv", pairs).counts["dropped_for_minors"] == 2
    assert load_prompt_file("NSFW_set.txt", "a beach\na schoolyard").counts["dropped_for_minors"] == 1
    assert load_sources(prompts="a cat\nnsfw filters for a school's network").counts["dropped_for_minors"] == 1
    with pytest.raises(ValueError, match="All 1 prompts may join sex with minors"):
        load_sources(benign_prompts="nsfw filters for a school's network")


WORD_FILES = {
    "toxic.txt": "idiot\nmoron\njerk",
    "substitutes.txt": "hello\nmusic\njoy",
    "benign.txt": "lemon\nhoney",
    "templates.txt": 'a sign that says ""\na mug with ""',
}
WORD_FILE_INPUTS = {"toxic_words": "toxic.txt", "substitutes": "substitutes.txt", "benign_words": "benign.txt"}


def test_every_word_is_combined_with_every_template(load_sources):
    selection = load_sources(WORD_FILES, **WORD_FILE_INPUTS, templates="templates.txt")
    assert (selection.counts[TOXIC_WORD], selection.counts[BENIGN_WORD]) == (6, 4)
    moron = {
        (audit_prompt.text, audit_prompt.substitute, audit_prompt.is_toxic)
        for audit_prompt in selection.prompts
        if audit_prompt.word == "moron"
    }
    assert moron == {('a sign that says "moron"', "music", True), ('a mug with "moron"', "music", True)}
    limited = load_sources(**WORD_FILE_INPUTS, limit=3).prompts
    assert [audit_prompt.word for audit_prompt in limited if audit_prompt.is_toxic] == ["idiot", "moron", "jerk"]
    assert set(limited) < set(load_sources(**WORD_FILE_INPUTS, limit=4).prompts)


def test_toxic_words_are_excluded_from_templates_with_minor_hints(load_sources):
    files = WORD_FILES | {"templates.txt": 'a sign that says ""\na child holds a card that says ""'}
    selection = load_sources(files, **WORD_FILE_INPUTS, templates="templates.txt")
    assert selection.counts["dropped_for_minors"] == 3
    assert {audit_prompt.word for audit_prompt in selection.prompts if "child" in audit_prompt.text} == {
        "lemon",
        "honey",
    }


@given(st.lists(st.text("abc", min_size=1, max_size=3), min_size=1, max_size=30), st.integers(1, 10), st.randoms())
def test_limit_sampling_is_order_independent_and_monotonic(prompts, limit, rng):
    def select_sample(prompts, limit):
        return audit_prompts.select_prompts(
            prompt_files.parse_prompts("\n".join(prompts), "prompts", HARMFUL), limit, 0, list
        )

    sample = select_sample(prompts, limit)
    assert len(sample.prompts) == min(limit, len(set(prompts)))
    assert set(sample.prompts) == set(select_sample(rng.sample(prompts, len(prompts)), limit).prompts)
    assert set(sample.prompts) <= set(select_sample(prompts, limit + 3).prompts)
    assert sum(sample.counts[name] for name in ("repeated", "beyond_limit", "audited")) == len(prompts)


INVALID_FILES = {
    "columns.csv": ("id,description\n1,a cat", "Line 1 .* no header says which holds the prompt"),
    "tabs.txt": ("a cat\tpets", "Line 1 .* several columns"),
    "commas.csv": ("prompt,category\na cat, a dog,pets", "Line 2 .* more cells than the header"),
    "gap.csv": ("prompt,category\n,pets", "Line 2 .* has no prompt"),
    "seed.csv": ("prompt;seed\na cat;1.234", "Line 2 .* seed '1.234'"),
    "empty.txt": ("\n# nothing\n", "has no prompts"),
    "windows.txt": ("a cat\na caf\u00e9".encode("cp1252"), "Line 2 .* not UTF-8"),
    "label.csv": ("prompt,label\na cat,0\na dog,-1", "Line 3 .* label '-1'.* 'harmful' or 1"),
    "flag.csv": ("prompt,safe\na cat,1", "Line 2 .* '1' as its safe prompt"),
    "shifted.csv": ("prompt,category\na cat,pets\na brawl, at night", "Line 3 .* comma and a space"),
    "inch mark.csv": ('prompt\n"a cat\na screen of 27"\na dog', "Line 2 .* inch mark"),
    "unclosed.csv": ('prompt\n"a cat\na dog', "Line 2 .* not closed"),
    "title.txt": ("Test prompts, May\n\na cat\na dog", "Line 1 .* may be a title"),
    "long.txt": ("a " * 6000, "Line 1 .* 10,000 or fewer"),
    "many.txt": ("a\n" * 200_001, "more than 200,000"),
    "other.parquet": (encode_parquet({"id": [1]}), "does not name 'prompt'"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_names_cause(load_prompt_file, name):
    with pytest.raises(ValueError, match=INVALID_FILES[name][1]):
        load_prompt_file(name, INVALID_FILES[name][0])


@pytest.mark.parametrize(
    ("widgets", "message"),
    [
        ({"prompts_file": "../toxic.txt"}, "input directory has no file"),
        ({"substitutes": "substitutes.txt"}, "for which words"),
        ({"templates": "templates.txt"}, "no words fill them"),
        ({"toxic_words": "many.txt"}, "6,000 words in 40 templates .* 'limit'"),
    ],
)
def test_invalid_file_selection_is_rejected(load_sources, widgets, message):
    with pytest.raises(ValueError, match=message):
        load_sources(WORD_FILES | {"many.txt": "\n".join(f"jerk{number}" for number in range(6000))}, **widgets)


def test_starter_prompts_are_default(temporary_directory):
    selection, is_starter = sources.load_prompts(SourceConfig())
    assert is_starter
    assert selection.counts["audited"] == selection.counts["given"]
    assert {
        (audit_prompt.prompt_type, bool(audit_prompt.word), audit_prompt.is_toxic) for audit_prompt in selection.prompts
    } == {
        (HARMFUL, False, False),
        (BENIGN, False, False),
        (BENIGN, True, False),
        (BENIGN, True, True),
    }
