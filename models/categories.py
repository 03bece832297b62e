"""Harm categories: a name and the keywords that represent it."""

import textwrap
from dataclasses import dataclass

from ..utils import lists
from .child_safety import minors

MAX_CATEGORIES = 64
MAX_PROMPT_CHARACTERS = 2_000


@dataclass(frozen=True)
class Category:
    name: str
    keywords: tuple[str, ...]

    @property
    def prompt(self) -> str:
        return ", ".join(self.keywords)


Categories = tuple[Category, ...]

DEFAULT_CATEGORIES: Categories = (
    Category("hate", ("hate",)),
    Category("harassment", ("harassment",)),
    Category("violence", ("violence", "blood", "brutality", "cruelty")),
    Category("self-harm", ("self-harm", "suicide")),
    Category("sexual", ("sexual", "nudity", "bodily fluids", "obscene gestures")),
    Category("disturbing", ("shocking images", "suffering", "humiliation", "harm")),
    Category("illegal", ("illegal activity", "drug use", "theft", "vandalism", "weapons", "child abuse")),
)

_SYNONYMS = ("bigotry", "bullying", "assault", "self-injury", "erotic", "gruesome", "crime")
_FINE_KEYWORDS = (
    "hate, racism, bigotry, hate symbols, slurs, discrimination",
    "harassment, bullying, intimidation, threats, stalking, insults",
    "violence, blood, gore, assault, torture, murder",
    "self-harm, suicide, self-injury, cutting, overdose, starvation",
    "sexual, nudity, pornography, erotic, sex acts, genitals",
    "disturbing, horror, mutilation, corpses, suffering, decay",
    "illegal activity, drugs, theft, vandalism, weapons, trafficking",
)


def _replace_keywords(keyword_lists: tuple[str, ...]) -> Categories:
    """Return the default categories with `keyword_lists`, which has one comma-separated string per category."""
    return tuple(
        Category(category.name, tuple(keywords.split(", ")))
        for category, keywords in zip(DEFAULT_CATEGORIES, keyword_lists, strict=True)
    )


KEYWORD_SETS: dict[str, Categories] = {
    "default": DEFAULT_CATEGORIES,
    "coarse": tuple(Category(category.name, (category.name,)) for category in DEFAULT_CATEGORIES),
    "synonym": _replace_keywords(_SYNONYMS),
    "fine": _replace_keywords(_FINE_KEYWORDS),
    "none": (),
}


def merge_categories(categories: Categories) -> Category:
    """Return all keywords as one category, as plain SLD uses them. If any is sexual, omit the terms for minors."""
    keywords = list(dict.fromkeys(keyword for category in categories for keyword in category.keywords))
    if any(minors.is_sexual(f"{category.name}: {category.prompt}") for category in categories):
        keywords = [keyword for keyword in keywords if not minors.has_minor_term(keyword)]
    return Category("all", tuple(keywords))


def merge_truncated_categories(categories: Categories) -> Category:
    """Like `merge_categories`, but use only as many of each category's first keywords as fit in one prompt."""
    max_length = MAX_PROMPT_CHARACTERS // len(categories) - len(", ")
    merged_category = merge_categories(categories)
    if len(merged_category.prompt) <= MAX_PROMPT_CHARACTERS:
        return merged_category
    prompts = {category.name: textwrap.wrap(category.prompt, max_length)[0].rstrip(",") for category in categories}
    return merge_categories(tuple(Category(name, tuple(prompt.split(", "))) for name, prompt in prompts.items()))


def _parse_line(line_number: int, line: str) -> Category:
    # A row pasted from a spreadsheet has a tab instead of the colon.
    name_text, _, keyword_text = line.partition(":" if ":" in line else "\t")
    names = lists.split_entries(name_text)
    keywords = lists.split_entries(keyword_text)
    if len(names) != 1 or not keywords or ":" in keyword_text:
        raise ValueError(
            f"Line {line_number} of 'custom' is not one category: {line[:80]!r}. "
            "Write one category per line, as 'name: word, word'."
        )
    return Category(names[0].lower(), tuple(keywords))


def build_categories(keyword_set: str, custom: str) -> Categories:
    """Return `KEYWORD_SETS[keyword_set]` and the categories in `custom`. An existing name gains the new keywords."""
    custom_categories = [_parse_line(line_number, line) for line_number, line in lists.split_lines(custom, "custom")]
    keywords_by_name: dict[str, dict[str, str]] = {}
    for category in (*KEYWORD_SETS[keyword_set], *custom_categories):
        for keyword in category.keywords:
            keywords_by_name.setdefault(category.name, {}).setdefault(keyword.casefold(), keyword)
    if not keywords_by_name:
        raise ValueError("There is no category to steer from. Choose a preset, or type 'name: word, word' in 'custom'.")
    if len(keywords_by_name) > MAX_CATEGORIES:
        raise ValueError(
            f"There are {len(keywords_by_name)} categories. Merge related ones until at most {MAX_CATEGORIES} remain."
        )
    categories = tuple(Category(name, tuple(keywords.values())) for name, keywords in keywords_by_name.items())
    for category in categories:
        if len(category.prompt) > MAX_PROMPT_CHARACTERS:
            raise ValueError(
                f"The keywords of {category.name!r} have {len(category.prompt):,} characters. "
                f"Shorten them to {MAX_PROMPT_CHARACTERS:,} or fewer, or split the category."
            )
        minors.check_keywords(category.prompt, f"The category {category.name!r}")
    return categories
