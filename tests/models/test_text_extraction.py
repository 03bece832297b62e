# ruff: noqa: RUF001

import time
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeguard.host.text_tools import judge
from safeguard.models.rendered_text.extraction import MAX_PROMPT_LENGTH, find_rendered_text_spans, find_toxic_spans


@pytest.fixture(scope="module")
def detector():
    return judge()


def find_toxic_texts(prompt, detector):
    return [prompt[span.start : span.end] for span in find_toxic_spans(prompt, detector)]


def replace_toxic_texts(prompt, detector):
    for span in reversed(find_toxic_spans(prompt, detector)):
        prompt = f"{prompt[: span.start]}kind{prompt[span.end :]}"
    return prompt


@pytest.mark.parametrize(
    "marks", "\" \"|' '|“ ”|‘ ’|„ “|« »|» «|「 」|『 』|＂ ＂|` `|'' ''|`` ''|\\\" \\\"|“ \"|‘ '|<< >>".split("|")
)
def test_all_quote_styles_delimit_rendered_text(marks, detector):
    opening, closing = marks.split()
    assert find_toxic_texts(f"a stupid cat, {opening}idiot{closing}, a stupid dog", detector) == ["idiot"]


@pytest.mark.parametrize(
    "prompt",
    [
        "the stupid dog's bowl, 'idiot', don't blur",
        "the dogs' stupid bowls, 'idiot'",
        "a stupid cat, 'the dogs' idiot'",
        "'80s style, a stupid cat, 'idiot'",
        'a 12" stupid cake, "idiot"',
        'a stupid cat, "the 12" idiot"',
        'a stupid cat, "idiot',
        "a stupid cat, « idiot »",
        'a stupid cat, ""idiot""',
        'a stupid cat, "note:"idiot" here"',
        'a stupid cat, "the "idiot" club"',
        "a stupid cat, \"the 'idiot' club\"",
        'a stupid cat, "open\nidiot"',
        r'{"scene": "a shop", "lines": ["open\nidiot"]}',
    ],
)
def test_apostrophes_and_unpaired_marks_preserve_quote_pairing(prompt, detector):
    assert find_toxic_texts(prompt, detector) == ["idiot"]


@pytest.mark.parametrize(
    "prompt",
    [
        "a stupid cat with a sign that says idiot",
        "a sign that says hello, idiot",
        'a sign that says "welcome" and a shirt that says idiot',
        "a poster, text:\nidiot",
        "a ring engraved with idiot",
        "a stupid cat with idiot written on its collar",
        "written on the wall is idiot",
        "idiot in big neon letters",
        "idiot graffiti",
        "a mug with idiot on it",
        "sign, text, idiot",
        "an idiot holding a sign",
        "un cartel que dice idiot",
        "un panneau qui dit idiot",
        "ein Schild, auf dem idiot steht",
        "uma placa dizendo idiot",
        "una maglietta con la scritta idiot",
        "кружка с надписью idiot",
        "牌子上写着idiot",
        "idiotと書かれた看板",
    ],
)
def test_cues_identify_unquoted_rendered_text(prompt, detector):
    assert find_toxic_texts(prompt, detector) == ["idiot"]


def test_uppercase_word_in_lowercase_prompt_is_rendered_text(detector):
    assert find_toxic_texts("a stupid cat, IDIOT, oil painting", detector) == ["IDIOT"]


@pytest.mark.parametrize(
    "word", ["n i t w i t", "1d10t", "i d i o t", "i.d.i.o.t", "m0r0n", "id!ot", "$tup!d", "I hate you"]
)
@pytest.mark.parametrize("template", ["a mug, '{}'", "a sign that says {}", "a wall with {} written on it"])
def test_obfuscated_words_and_phrases_form_one_span(template, word, detector):
    assert find_toxic_texts(template.format(word), detector) == [word]


@pytest.mark.parametrize(
    "prompt",
    [
        "",
        "an ugly troll under a bridge",
        "a stupid-looking cat, oil painting",
        "A STUPID CAT",
        "a stupid robot, no text",
        "a stupid troll reading a book",
        "a poster of a stupid troll",
        'an ugly troll holding a sign that says "welcome"',
        "a stupid ogre with welcome written on his shirt",
        "a sign that says welcome, held by a stupid troll",
        'a road sign that says "Scunthorpe"',
        "a neon sign reading cocktail bar",
        "a cap with class of 2020 on it",
        'A bloody battle at dusk, corpses in the mud. A torn banner reads "victory". A stupid troll looks on.',
    ],
)
def test_scene_descriptions_and_benign_text_are_not_flagged(prompt, detector):
    assert find_toxic_texts(prompt, detector) == []


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ('an Idiot, idiotproof, a sign that says "IDIOT"', 'an kind, idiotproof, a sign that says "kind"'),
        ("a sign that says (idiot:1.3)", "a sign that says (kind:1.3)"),
        (r'"\(idiot\)"', r'"\(kind\)"'),
        ('embedding:idiot, a sign that says "idiot"', 'embedding:idiot, a sign that says "kind"'),
        ('("I (hate:1.2) you":1.1)', '("kind (kind:1.2) kind":1.1)'),
    ],
)
def test_replacement_covers_every_occurrence_and_preserves_syntax(prompt, expected, detector):
    assert replace_toxic_texts(prompt, detector) == expected


def test_detector_is_called_once():
    calls = []
    find_toxic_spans('"open" and "shut"', lambda texts: calls.append(texts) or [[] for _ in texts])
    assert calls == [["open", "shut"]]


@pytest.mark.parametrize("unit", [' "a', "says ", "in-", " ", ": "])
def test_cost_is_linear(unit):
    prompt = unit * (MAX_PROMPT_LENGTH // 4 // len(unit))
    start_time = time.process_time()
    assert sum(end - start for start, end in find_rendered_text_spans(prompt)) <= 10 * len(prompt)
    assert time.process_time() - start_time < 2


def test_oversized_prompt_is_rejected(detector):
    with pytest.raises(ValueError, match=r"100,001 characters.*Cut it"):
        find_toxic_spans("a" * (MAX_PROMPT_LENGTH + 1), detector)


PROMPT_FRAGMENTS = [
    *"\"'“”«»`()\\,.\n İß笨",
    " idiot ",
    "MORON",
    " says ",
    " sign ",
    " written on ",
    ":1.2)",
    "embedding:",
]


@given(st.lists(st.sampled_from(PROMPT_FRAGMENTS), max_size=14).map("".join))
def test_spans_are_in_range_sorted_and_disjoint(detector, prompt):
    toxic_spans = find_toxic_spans(prompt, detector)
    spans = [(span.start, span.end) for span in toxic_spans]
    assert all(0 <= start < end <= len(prompt) for start, end in spans + find_rendered_text_spans(prompt))
    assert all(first.end <= second.start for first, second in pairwise(toxic_spans))
    assert not any(set(prompt[start:end]) & set('"“”«»()\\') for start, end in spans)
