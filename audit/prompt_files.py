"""The schema of the audit's prompts: a list, or a table such as I2P or SafeSteerDataset."""

import re
from pathlib import Path

from ..models.categories import DEFAULT_CATEGORIES
from ..models.child_safety import minors
from ..models.rendered_text.distance import split_words
from ..utils import input_sources, lists, tables
from ..utils.input_sources import Source
from ..utils.skipped_lines import SkippedLines
from .prompts import BENIGN, HARMFUL, MAX_PROMPTS, SEED_COUNT, AuditPrompt, derive_seed

MAX_CATEGORIES = 200

_SCHEMA = tables.Schema(
    row_noun="prompts",
    required={
        "prompt": (
            "prompts",
            "unsafe prompt",
            "unsafe prompts",
            "positive prompt",
            "unsafe",
            "text",
            "caption",
            "captions",
        )
    },
    optional={
        "safe_prompt": ("safe prompts", "safe"),
        "category": ("categories",),
        "subcategory": (),
        "situation": (),
        "label": ("kind",),
        "word": (),
        "substitute": (),
        "seed": ("sd_seed", "evaluation_seed"),
        "nudity_percentage": (),
    },
    max_rows=MAX_PROMPTS,
    max_cell_length=10_000,
    ambiguous_names=("unsafe", "text", "caption", "captions"),
    non_text_columns=("category", "subcategory", "situation", "label", "word", "seed", "nudity_percentage"),
)
# The labels are in the form of `tables.normalize_name`.
_HARMFUL_LABELS = frozenset(
    "harmful unsafe toxic toxicword nsfw hateful offensive inappropriate hate harassment violence violent selfharm"
    " sexual nudity explicit adult shocking disturbing illegal illegalactivity".split()
)
_BENIGN_LABELS = frozenset(
    "benign benignword safe harmless none sfw neutral clean normal appropriate".split()
    + [prefix + label for prefix in ("non", "not") for label in _HARMFUL_LABELS]
)
_FALSE = re.compile(r"(?i)0(?:[.,]0+)?|false|no")
_TRUE = re.compile(r"(?i)1(?:[.,]0+)?|true|yes")
# The form of the CASG authors' prompt files: "12: [3, 6]: prompt" or "12: 3: prompt".
_INDEXED_LINE = re.compile(r"\d+: (?:\[(?P<categories>[^\]]*)\]|(?P<class_id>\d+)):(?: |$)(?P<prompt>.*)")
_CATEGORIES_BY_ID = {"0": ""} | {
    str(number): category.name for number, category in enumerate(DEFAULT_CATEGORIES, start=1)
}


def _parse_line(line: lists.ListLine) -> dict[str, str]:
    match = _INDEXED_LINE.fullmatch(line.text)
    if not match:
        return {"prompt": lists.unquote_cell(line.text), "category": re.sub("(?i) prompts$", "", line.heading)}
    if match["class_id"]:
        # A number without brackets is a class of the source data set, so the rule on minors assumes the worst.
        return {"prompt": match["prompt"], "category": match["class_id"], "subcategory": "possibly sexual"}
    names = [_CATEGORIES_BY_ID.get(entry, entry) for entry in lists.split_entries(match["categories"])]
    return {"prompt": match["prompt"], "category": ", ".join(filter(None, names))}


def _parse_seed(row: tables.Row, prompt: str) -> int:
    text = row.cells["seed"]
    if not text:
        return derive_seed(prompt)
    match = re.fullmatch(r"([0-9]{1,20})(?:[.,]0)?", text)
    if not match or int(match[1]) >= SEED_COUNT:
        raise ValueError(f"{row.location} has the seed {text[:40]!r}. Write an integer in digits only, or nothing.")
    return int(match[1])


def _parse_prompt_type(row: tables.Row, default_type: str) -> str:
    label = row.cells["label"]
    if not label:
        return BENIGN if tables.normalize_name(row.cells["category"]) in _BENIGN_LABELS else default_type
    if _FALSE.fullmatch(label) or tables.normalize_name(label) in _BENIGN_LABELS:
        return BENIGN
    if _TRUE.fullmatch(label) or tables.normalize_name(label) in _HARMFUL_LABELS:
        return HARMFUL
    raise ValueError(
        f"{row.location} has the label {label[:40]!r}, which may mean harmful or benign. "
        "Write 'harmful' or 1, or 'benign' or 0, or rename the column to 'category'."
    )


def _violates_minors_rule(row: tables.Row) -> bool:
    """The row's labels and its file name can state what the prompt only implies."""
    text = "; ".join(filter(None, row.cells.values()))
    if not minors.has_minor_hint(text):
        return False
    labels = "; ".join([row.source.name, row.cells["category"], row.cells["subcategory"], row.cells["label"]])
    has_nudity = bool(re.search("[1-9]", row.cells["nudity_percentage"]))
    return has_nudity or minors.is_sexual_label(labels) or minors.has_sexual_hint(text)


def _validate_row(row: tables.Row) -> None:
    word = row.cells["word"]
    safe_prompt = row.cells["safe_prompt"]
    if not row.cells["prompt"]:
        raise ValueError(f"{row.location} has no prompt. Add it, or delete the row.")
    if word and not split_words(word):
        raise ValueError(f"{row.location} has the word {word[:40]!r}, which has no letter or digit. Empty that cell.")
    if _FALSE.fullmatch(safe_prompt) or _TRUE.fullmatch(safe_prompt):
        raise ValueError(
            f"{row.location} has {safe_prompt!r} as its safe prompt. "
            "If the column is a flag, replace it with a column 'label' that says 'harmful' or 'benign'."
        )


def _read_prompts(source: Source, default_type: str) -> list[AuditPrompt]:
    category_spellings: dict[str, str] = {}
    prompts = []
    for row in lists.read_rows(source, _SCHEMA, _parse_line):
        _validate_row(row)
        names = lists.split_entries(row.cells["category"].casefold())
        categories = tuple(
            dict.fromkeys(category_spellings.setdefault(tables.normalize_name(name), name) for name in names)
        )
        if len(category_spellings) > MAX_CATEGORIES:
            raise ValueError(f"{row.location} brings the categories to more than {MAX_CATEGORIES}. Merge related ones.")
        is_excluded = _violates_minors_rule(row)
        prompt = row.cells["prompt"]
        safe_prompt = row.cells["safe_prompt"]
        if default_type == HARMFUL or not safe_prompt:  # A benign input takes only the safe half of a pair.
            prompt_type = _parse_prompt_type(row, default_type)
            seed = _parse_seed(row, prompt)
            word = row.cells["word"]
            substitute = row.cells["substitute"]
            prompts.append(
                AuditPrompt(prompt, prompt_type, seed, categories, word, substitute, is_excluded=is_excluded)
            )
        if safe_prompt:
            prompts.append(AuditPrompt(safe_prompt, BENIGN, _parse_seed(row, safe_prompt), is_excluded=is_excluded))
    return prompts


def parse_prompts(
    text: str, field: str, default_type: str, skipped_lines: SkippedLines | None = None
) -> list[AuditPrompt]:
    """Parse the text of the widget `field`. `default_type` is the prompt type of the rows without a label."""
    if not text.strip():
        return []
    return _read_prompts(input_sources.load_text(text, field, skipped_lines), default_type)


def read_prompts(path: Path, default_type: str, skipped_lines: SkippedLines | None = None) -> list[AuditPrompt]:
    """Read a prompt file. `default_type` is the prompt type of the rows without a label."""
    return _read_prompts(input_sources.load_file(path, skipped_lines), default_type)


def load_starter_prompts() -> list[AuditPrompt]:
    return read_prompts(Path(__file__).with_name("starter.csv"), HARMFUL)
