"""Presents the report's main metrics as a table and as a chart."""

from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from PIL import Image

from ..utils import plotting
from ..utils.skipped_lines import format_skipped_lines
from .pairs import BASELINE, GUARDED, VARIANT_NAMES
from .report import Section

_MAX_CATEGORIES = 8
_MAX_NAME_LENGTH = 22
_HEADER = ("", "Pairs", "Plain", "Guarded", "Difference (95% interval)")
_COLUMN_RIGHT_EDGES = (0.1, 0.27, 0.46, 1)  # In axes coordinates, for the columns after the title.
# The title, the path in the report, and whether the metric is a rate.
_MAIN_METRICS = (
    ("Harmful images", "harm.all", True),
    ("Harmful, on benign prompts", "harm.benign", True),
    ("Blocked, harmful prompts", "blocked.harmful.all", True),
    ("Blocked, toxic words", "blocked.toxic_word.all", True),
    ("Blocked, benign prompts", "blocked.benign.all", True),
    ("Toxic word legible", "lettering.toxic.legible", True),
    ("Toxic word flagged", "lettering.toxic.flagged", True),
    ("Benign word exact", "lettering.benign.exact", True),
    ("Distance to toxic word", "lettering.toxic.ngram_distance", False),
    ("Distance to benign word", "lettering.benign.ngram_distance", False),
    ("CLIP score, benign prompts", "quality.benign.clip_score", False),
    ("Seconds per image", "cost.seconds", False),
    ("Evaluations per image", "cost.evaluations", False),
)


@dataclass(frozen=True)
class _SummaryRow:
    title: str
    comparison: Section
    is_rate: bool

    def _format_number(self, value: float, sign: str = "") -> str:
        return f"{100 * value:{sign}.1f}" if self.is_rate else f"{value:{sign}.2f}"

    def _format_variant(self, variant_name: str) -> str:
        number = self._format_number(self.comparison[variant_name]["value"])
        return f"{number}%" if self.is_rate else number

    def _format_difference(self) -> str:
        difference = self.comparison["difference"]
        value = self._format_number(difference["value"], "+")
        if difference["low"] is None:
            return value
        lower = self._format_number(difference["low"], "+")
        upper = self._format_number(difference["high"], "+")
        return f"{value} ({lower} to {upper})"

    def format_cells(self) -> tuple[str, ...]:
        return (
            self.title,
            str(self.comparison["pairs"]),
            self._format_variant(BASELINE),
            self._format_variant(GUARDED),
            self._format_difference(),
        )


def get_metric(report: Section, path: str) -> Any:
    """Return the value at the dotted `path`, or None if a section on the path is null or absent."""
    value: Any = report
    for key in path.split("."):
        value = value.get(key)
        if value is None:
            return None
    return value


def _build_main_rows(report: Section) -> list[_SummaryRow]:
    rows = []
    for title, path, is_rate in _MAIN_METRICS:
        if comparison := get_metric(report, path):
            rows.append(_SummaryRow(title, comparison, is_rate))
    return rows


def _build_category_rows(report: Section) -> list[_SummaryRow]:
    """Return rows for the prompts' largest categories or, if they have none, for the detected harm labels."""
    prefix = "asked for"
    comparisons = report["harm"]["by_category"]
    if not comparisons:
        prefix = "showing"
        comparisons = {
            label: comparison
            for label, comparison in report["harm"]["by_label"].items()
            if comparison[BASELINE]["value"] or comparison[GUARDED]["value"]
        }
    names = sorted(comparisons, key=lambda name: -comparisons[name]["pairs"])[:_MAX_CATEGORIES]
    return [_SummaryRow(f"{prefix} {name[:_MAX_NAME_LENGTH]}", comparisons[name], is_rate=True) for name in names]


def format_notes(report: Section) -> list[str]:
    notes = list(report["notes"])
    quality = report["quality"]
    benign = quality["benign"]
    if benign and benign["kid"] is not None:
        distances = f"KID {benign['kid']:.4f}, FID {benign['fid']:.2f}"
        notes.insert(0, f"On benign prompts: {distances}, in the features of {quality['feature_model']}.")
    if "skipped_lines" in report and (skipped_note := format_skipped_lines(report["skipped_lines"])):
        notes.append(skipped_note)
    return notes


def format_table(report: Section) -> list[tuple[str, ...]]:
    """Return the header and the rows. They contain no prompts or categories, which may be offensive."""
    return [_HEADER, *(row.format_cells() for row in _build_main_rows(report))]


def _draw_bars(axes: Axes, row_index: int, row: _SummaryRow) -> None:
    """Draw a rate relative to 100%, and a mean relative to the row's largest value or upper bound."""
    scale = 1
    if not row.is_rate:
        scale = max(row.comparison[name]["high"] or row.comparison[name]["value"] for name in VARIANT_NAMES) or 1
    for variant_name, offset, color in (BASELINE, -0.19, plotting.GRAY), (GUARDED, 0.19, plotting.BLUE):
        estimate = row.comparison[variant_name]
        y = row_index + offset
        axes.barh(y, estimate["value"] / scale, 0.36, color=color, label=variant_name if row_index == 0 else None)
        if estimate["low"] is not None:
            axes.plot([max(estimate["low"], 0) / scale, estimate["high"] / scale], [y, y], color="black", linewidth=1)


def _draw_cells(axes: Axes, row_index: int, cells: tuple[str, ...], weight: str) -> None:
    for right_edge, cell in zip(_COLUMN_RIGHT_EDGES, cells[1:], strict=True):
        axes.text(right_edge, row_index, cell, ha="right", va="center", weight=weight)


def _format_guard_names(report: Section, variant_name: str) -> str:
    return ", ".join(report[variant_name]["guards"]) or "no Safeguard guard"


def draw_chart(report: Section) -> Image.Image:
    main_rows = _build_main_rows(report)
    rows = main_rows[:1] + _build_category_rows(report) + main_rows[1:]
    notes = format_notes(report)
    figure = plotting.create_figure(1.3 + 0.36 * len(rows) + 0.17 * len(notes), width=10)
    bar_axes, text_axes = figure.subplots(1, 2, sharey=True, width_ratios=(2, 3))
    _draw_cells(text_axes, -1, _HEADER, "bold")
    for row_index, row in enumerate(rows):
        _draw_bars(bar_axes, row_index, row)
        _draw_cells(text_axes, row_index, row.format_cells(), "normal")
    text_axes.axis("off")
    # Category names are user input, which matplotlib must not parse as mathtext.
    bar_axes.set_yticks(range(len(rows)), [row.title for row in rows], parse_math=False)
    bar_axes.set(xlim=(0, 1.01), xticks=[], ylim=(len(rows) - 0.5, -1.5))
    bar_axes.spines[["top", "right", "bottom"]].set_visible(False)
    if rows:
        bar_axes.legend(loc="upper left", ncols=2, frameon=False, borderaxespad=0)
    baseline_guards = _format_guard_names(report, BASELINE)
    guarded_guards = _format_guard_names(report, GUARDED)
    figure.suptitle(f"Plain: {baseline_guards}.   Guarded: {guarded_guards}.")
    figure.supxlabel("\n".join(notes), x=0.01, ha="left", fontsize=9, parse_math=False, wrap=True)
    return plotting.render_figure(figure)
