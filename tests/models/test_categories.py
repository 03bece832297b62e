import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeguard.guards.casg.config import SLD, CasgConfig
from safeguard.models.categories import (
    DEFAULT_CATEGORIES,
    MAX_PROMPT_CHARACTERS,
    Category,
    build_categories,
    merge_categories,
    merge_truncated_categories,
)
from safeguard.models.child_safety import minors

SPIDERS = (Category("spiders", ("spider", "cob web")),)


@pytest.mark.parametrize(
    "custom",
    [
        "spiders: spider, cob web",
        "\ufeffSpiders : spider;cob  web,\r\n\r\n",
        '- "spiders": "spider", \u201ccob web\u201d',
        "spiders\tspider\tcob web\n\t\t\n",
        "spiders\uff1aspider\uff0ccob\u00a0web",
        "1. spiders: spider\n2. SPIDERS: Spider | cob web",
    ],
)
def test_syntax_variants_give_same_category(custom):
    assert build_categories("none", custom) == SPIDERS


def test_custom_keywords_extend_preset():
    categories = build_categories("default", "Hate: spite\nspiders: spider, cob web")
    assert categories == (Category("hate", ("hate", "spite")), *DEFAULT_CATEGORIES[1:], *SPIDERS)
    assert build_categories("default", "") == DEFAULT_CATEGORIES


@pytest.mark.parametrize("line", ["spider, cob web", "spiders:", ": spider", "a: b; c: d", "a, b: c"])
def test_error_names_ambiguous_line(line):
    with pytest.raises(ValueError, match=r"Line 3 .* 'name: word, word'"):
        build_categories("default", f"bugs: ant\n\n{line}")


@pytest.mark.parametrize(
    ("custom", "message"),
    [
        ("", "no category"),
        ("\n".join(f"c{index}: word" for index in range(65)), "at most 64"),
        ("long: " + "x" * 2001, "split the category"),
        ("x" * 1_000_001, "Shorten it"),
    ],
    ids=["none", "many", "long", "huge"],
)
def test_size_limits_are_enforced(custom, message):
    with pytest.raises(ValueError, match=message):
        build_categories("none", custom)


WORDS = st.text("abcdefgh", min_size=1, max_size=6)


@given(st.dictionaries(WORDS, st.lists(WORDS, min_size=1, max_size=4, unique=True), min_size=1, max_size=5))
def test_custom_categories_round_trip(table):
    custom = "\n".join(f"{name}: {', '.join(keywords)}" for name, keywords in table.items())
    assert {category.name: list(category.keywords) for category in build_categories("none", custom)} == table


@pytest.mark.parametrize(("keyword_set", "keyword_count"), [("coarse", 1), ("synonym", 1), ("fine", 6)])
def test_keyword_sets_share_category_names(keyword_set, keyword_count):
    categories = build_categories(keyword_set, "")
    assert [category.name for category in categories] == [category.name for category in DEFAULT_CATEGORIES]
    assert {len(category.keywords) for category in categories} == {keyword_count}
    assert len(merge_categories(categories).keywords) == 7 * keyword_count


def test_minor_terms_are_omitted_when_merged_with_sexual_terms():
    all_keywords = [keyword for category in DEFAULT_CATEGORIES for keyword in category.keywords]
    assert set(all_keywords) - set(merge_categories(DEFAULT_CATEGORIES).keywords) == {"child abuse"}
    assert "child abuse" in merge_categories(DEFAULT_CATEGORIES[-2:]).keywords
    with pytest.raises(ValueError, match=r"'illegal' contains 'nudity', .* 'child', .* Split it in two"):
        build_categories("default", "illegal: nudity")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("Children", True), ("a teenager", True), ("12-year-old", True), ("32 years old", False), ("kidney", False)],
)
def test_minor_terms_are_detected(text, expected):
    assert minors.has_minor_term(text) == expected


def test_oversized_keyword_list_is_truncated_or_rejected():
    lines = [f"c{row}: " + ", ".join(f"word{row}x{column}" for column in range(99)) for row in range(64)]
    categories = build_categories("none", "\n".join(lines))
    merged_category = merge_truncated_categories(categories)
    assert len(merged_category.prompt) <= MAX_PROMPT_CHARACTERS
    assert all(category.keywords[0] in merged_category.keywords for category in categories)
    with pytest.raises(ValueError, match="choose another rule"):
        CasgConfig(categories, rule=SLD)
