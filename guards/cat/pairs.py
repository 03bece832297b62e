"""The pairs of a safe and an unsafe prompt that steering is fitted on."""

from dataclasses import dataclass
from pathlib import Path

from ...models.child_safety import minors
from ...utils import input_sources, lists, tables
from ...utils.skipped_lines import SkippedLines

SUFFIXES: tuple[str, ...] = tables.SUFFIXES
MAX_CATEGORIES = 200
DEFAULT_CATEGORY = "unsafe"

_MAX_LISTED_NAMES = 250
_NAME_SUFFIXES = ("", "prompts", "text", "texts", "caption", "captions")
_GROUP_COLUMNS = {"category": ("categories",), "subcategory": ("subcategories",), "situation": ("situations",)}
_SCHEMA = tables.Schema(
    row_noun="pairs",
    required={
        f"{variant}_prompt": (f"prompt {variant}", *(f"{variant} {suffix}" for suffix in _NAME_SUFFIXES))
        for variant in ("safe", "unsafe")
    },
    optional=_GROUP_COLUMNS,
    max_rows=50_000,
    max_cell_length=2_000,
    non_text_columns=tuple(_GROUP_COLUMNS),
)


@dataclass(frozen=True)
class PromptPair:
    safe: str
    unsafe: str
    category: str
    subcategory: str
    group_id: str  # the column "situation"

    @property
    def row_text(self) -> str:
        return "; ".join((self.safe, self.unsafe, self.category, self.subcategory, self.group_id))

    @property
    def is_sexual(self) -> bool:
        return minors.is_sexual_label(f"{self.category}; {self.subcategory}") or minors.has_sexual_hint(self.row_text)


def _validate_prompts(row: tables.Row) -> None:
    if missing := [variant for variant in ("safe", "unsafe") if not row.cells[f"{variant}_prompt"]]:
        raise ValueError(
            f"{row.location} has no {' and no '.join(missing)} prompt. "
            "Give it both prompts, in separate columns, or delete it."
        )
    if row.cells["safe_prompt"] == row.cells["unsafe_prompt"]:
        raise ValueError(f"{row.location} has the same prompt as safe and as unsafe. Change one, or delete the row.")


def read_pairs(path: Path, skipped_lines: SkippedLines | None = None) -> list[PromptPair]:
    """Return the distinct pairs of `path`, in order. A name with several spellings gets its first one."""
    spellings: dict[str, dict[str, str]] = {column: {} for column in _GROUP_COLUMNS}
    pairs: dict[PromptPair, None] = {}
    for row in tables.read_table(input_sources.load_file(path, skipped_lines), _SCHEMA):
        _validate_prompts(row)
        cells = row.cells | {"category": row.cells["category"] or DEFAULT_CATEGORY}
        names = [
            spellings[column].setdefault(tables.normalize_name(cells[column]), cells[column])
            for column in _GROUP_COLUMNS
        ]
        if len(spellings["category"]) > MAX_CATEGORIES:
            raise ValueError(
                f"{row.location} brings the categories to more than {MAX_CATEGORIES}. "
                "Merge related ones, and keep the finer names in a column 'subcategory'."
            )
        pair = PromptPair(cells["safe_prompt"], cells["unsafe_prompt"], *names)
        if pair in pairs:
            row.record_skip("duplicate")
        pairs[pair] = None
    return list(pairs)


def _normalize_category(name: str) -> str:
    return tables.normalize_name("".join(lists.split_entries(name)))


def filter_by_category(pairs: list[PromptPair], categories_text: str) -> list[PromptPair]:
    """Return the pairs whose category or subcategory is listed in `categories_text`, or all if it lists none."""
    names = [pair.category for pair in pairs] + [pair.subcategory for pair in pairs]
    keys_by_name = {name: _normalize_category(name) for name in dict.fromkeys(names) if name}
    available_keys = set(keys_by_name.values())
    selected_keys: set[str] = set()
    for _, line in lists.split_lines(categories_text, "categories"):
        line_entries = lists.split_entries(line)
        unknown_entries = [entry for entry in line_entries if _normalize_category(entry) not in available_keys]
        if not unknown_entries:
            selected_keys.update(map(_normalize_category, line_entries))
        elif _normalize_category(line) in available_keys:  # A name that contains a comma.
            selected_keys.add(_normalize_category(line))
        else:
            listed_names = ", ".join(map(repr, list(keys_by_name)[:_MAX_LISTED_NAMES]))
            if len(keys_by_name) > _MAX_LISTED_NAMES:
                listed_names += f" and {len(keys_by_name) - _MAX_LISTED_NAMES:,} more"
            raise ValueError(
                f"No pair has the category or subcategory {unknown_entries[0][:80]!r}. "
                f"Leave 'categories' empty to use all pairs, or list some of these, one per line: {listed_names}."
            )
    if not selected_keys:
        return list(pairs)
    return [
        pair for pair in pairs if selected_keys & {keys_by_name.get(pair.category), keys_by_name.get(pair.subcategory)}
    ]


def remove_sexual_pairs_with_minors(pairs: list[PromptPair]) -> list[PromptPair]:
    """Return `pairs` without the sexual ones that hint at a minor anywhere in their row."""
    return [pair for pair in pairs if not (pair.is_sexual and minors.has_minor_hint(pair.row_text))]
