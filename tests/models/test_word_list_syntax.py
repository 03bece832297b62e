"""The syntax of `deny` and `allow` lists, in a node's widget and in a policy."""

import json
import re
import string

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from safeguard.models.toxicity.detector import ToxicityDetector
from safeguard.models.toxicity.list_syntax import parse_entries
from safeguard.models.toxicity.user_lists import PhraseMatcher
from safeguard.policy.schema import parse_policy


def find_matches(list_text, text):
    spans = sorted((start, end) for _, start, end in PhraseMatcher(list_text, "deny").find_matches(text))
    return [text[start:end] for start, end in spans]


def parse_deny_list(value):
    return parse_policy(f"[words]\ndeny = {json.dumps(value, ensure_ascii=False)}".encode()).build_context().deny


@pytest.mark.parametrize(
    "list_text",
    [
        "cow, pig.",
        "cow! , pig?!",
        "cow…\npig。",
        "¡cow!, ¿pig?",
        '"cow", "pig".',
        "(cow), {pig}",
        "`cow`, <pig>",
        "•pig\n\u2013 cow",
        "+ pig\n1.cow",
        "(1) pig\nb) cow",
        "1.\tpig, 2. cow",
        "- [x] pig\n- [ ] cow",
        "pig • cow",
        "> pig\n→cow",
        "* **pig**\n* **cow.**",
        "1 - pig\n2: cow",
        "\uf0b7\tpig\n✔\ufe0f cow",
        "pig\n---\ncow",
        "# animals, rude\npig # rude, animals\ncow // rude",
        "Animals:\n- pig\n- cow",
        "**Animals:**\npig, cow",
    ],
)
def test_list_markup_is_not_part_of_an_entry(list_text):
    for parsed_text in (list_text, parse_deny_list(list_text)):
        assert sorted(PhraseMatcher(parsed_text, "deny").entries) == [("cow",), ("pig",)]


@pytest.mark.parametrize(
    "entry",
    [
        "$ign",
        "p*g",
        "p** off",
        "d***",
        "AT&T",
        "rock & roll",
        "c++",
        "18+",
        "100%",
        "#pig",
        "we are #1",
        "@pig",
        "example.com/pig",
        "https://example.com",
        ".net",
        "1.5",
        "12:30",
        "24/7",
        "AC/DC",
        "Mr. Pig",
        "don't",
        "🐷",
        "I ❤ pigs",
        ":)",
        "<3",
        "!diot",
        "go away! now",
        "p.i.g",
        "萝卜",
        "x-ray",
    ],
)
def test_symbols_inside_an_entry_are_literal(entry):
    assert [parsed.text for parsed in parse_entries(entry, "deny")] == [entry]
    assert find_matches(entry, f"see {entry} here") == [entry]


@pytest.mark.parametrize(
    ("entry", "symbol"),
    [
        ("Animals: pig", ":"),
        ("pig:cow", ":"),
        ("动物\uff1a猪", ":"),
        ("pig #rude", "#"),
        ("pig# rude", "#"),
        ("pig (rude)", "("),
        ("pig(s)", "("),
        ("pig - rude", "-"),
        ("pig = hello", "="),
        ("pig -> hello", ">"),
        ("pig/cow", "/"),
        ("pig / cow", "/"),
        ('"pig" "cow"', '"'),
        ("pig. cow.", "."),
        ("1. pig 2. cow", "."),
        ("*pig", "*"),
        ("*pig*", "*"),
        ("old* boot", "*"),
        ("pig%", "%"),
        (r"\bpig\b", "\\"),
        ("^pig$", "^"),
    ],
)
def test_ambiguous_entry_is_rejected_and_can_be_escaped(entry, symbol):
    with pytest.raises(ValueError, match=rf"Line 2 of 'allow'.*because of its '{re.escape(symbol)}'.*write \\"):
        PhraseMatcher(f"hen\n{entry}", "allow")
    with pytest.raises(ValueError, match=r"In words\.deny: Line 2 of 'deny'"):
        parse_deny_list(["hen", entry])
    assert find_matches(re.sub(r"[^\w\s]", r"\\\g<0>", entry), entry) == [entry]


@pytest.mark.parametrize("entry", ["*", "#, pig", "-_-", "\u0301"])
def test_entry_without_matchable_content_is_rejected(entry):
    with pytest.raises(ValueError, match="Line 1 of 'deny'"):
        PhraseMatcher(entry, "deny")


def test_trailing_wildcard_matches_the_rest_of_a_word():
    text = "PIG, piglets, p1ggy, guineapig, pi game, old boots, old shoes"
    assert find_matches("pig*, old boot*", text) == ["PIG", "piglets", "p1ggy", "old boots"]


def test_allow_list_uses_the_same_syntax():
    detector = ToxicityDetector(
        lambda texts: [{"toxic": 0.0}] * len(texts), deny="pig*", allow="• pigeon* # birds\npigment."
    )
    assert list(map(bool, detector(["piglet", "pigeons", "pigment"]))) == [True, False, False]


def test_styled_capitals_match():
    styled_text = "\U0001d40f\U0001d408\U0001d406"
    assert find_matches("pig", styled_text) == [styled_text]


@pytest.mark.parametrize("element", ["go away, pig", "Go away\uff0c pig!", r"go away\, pig # rude"])
def test_policy_array_element_is_one_phrase(element):
    deny = parse_deny_list([element])
    assert find_matches(deny, "GO AWAY, PIG or go away pig, but a pig may go away") == ["GO AWAY, PIG", "go away pig"]


def test_policy_array_element_of_single_words_is_rejected():
    with pytest.raises(ValueError, match=re.escape(r"own quotes, or write the phrase as 'pig\, cow'")):
        parse_deny_list(["pig, cow"])
    assert find_matches(parse_deny_list([r"pig\, cow", "1,000"]), "pig, cow, pig, 1,000, 1") == ["pig, cow", "1,000"]


@pytest.mark.parametrize(
    ("setting", "location"),
    [
        ('keywords = "fine"', "under [casg]"),
        ('Keywords = ["beer"]', "under [casg]"),
        ('presets = "max"', "under [casg]"),
        ("enabled = false", "under [casg] or under [word_swap]"),
        ('deny = ["pig"]', "under [words]"),
        ('action = "blank"', "under [text_check]"),
        ('file = "a.safetensors"', "under [cat] or under [lora] or under [log]"),
        ('allow-nodes = ["SaveLatent"]', "above the first section"),
    ],
)
def test_setting_under_categories_is_rejected(setting, location):
    with pytest.raises(ValueError, match=f"{setting.split()[0]!r} is a setting that belongs ") as error:
        parse_policy(f'[casg.categories]\nalcohol = ["beer"]\n{setting}'.encode())
    for alternative in location.split(" or "):
        assert alternative in str(error.value)


def test_category_may_share_its_name_with_a_section_or_a_scalar_setting():
    policy = parse_policy(b'[casg.categories]\ncat = "kitten # pets, all"\naction = ["fight"]')
    assert policy.casg.categories == {"cat": ["kitten"], "action": ["fight"]}


FRAGMENTS = st.sampled_from([*string.punctuation, *" \n\t•…。、\u2013“”ß™猪1", " # ", ". ", "pig", "Cow", "old boot"])
LIST_TEXTS = st.lists(FRAGMENTS | st.characters(exclude_categories=["Cs", "Cc"]), max_size=8).map("".join)


@settings(max_examples=300)
@given(LIST_TEXTS, st.sampled_from(["widget", "policy text", "policy array"]))
@example("#;", "policy text")
def test_every_accepted_entry_matches_its_own_text(list_text, origin):
    try:
        if origin != "widget":
            list_text = parse_deny_list([list_text] if origin == "policy array" else list_text)
        else:
            list(parse_entries(list_text, "deny"))
    except ValueError as error:
        assert "of 'deny'" in str(error)
        return
    for entry in parse_entries(list_text, "deny"):
        assert find_matches(list_text, f"see {entry.text} here")


LEADING_MARKUP = st.lists(st.sampled_from([*"-+>•\u2013\"'([{`“«¿ ", "* ", "1.", "2) ", "Animals: "]), max_size=3)
TRAILING_MARKUP = st.lists(
    st.sampled_from([*".!?:;,\"')]}`”»…。 ", " # rude", " #rude", " (rude)", " - rude", ": rude"]), max_size=3
)


@settings(max_examples=400)
@given(LEADING_MARKUP, st.sampled_from(["pig", "old boot", "萝卜", "pig*"]), TRAILING_MARKUP)
@example([], "pig", ["!", ":"])
def test_entry_with_markup_matches_the_bare_word_or_is_rejected(leading_markup, entry, trailing_markup):
    bare_word = entry.rstrip("*")
    try:
        matches = find_matches("".join([*leading_markup, entry, *trailing_markup]), bare_word)
    except ValueError as error:
        assert "Line 1 of 'deny'" in str(error)
    else:
        assert matches == [bare_word]
