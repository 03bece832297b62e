"""Prints results as a Markdown table, one row at a time, so that a long run shows its progress."""

from collections.abc import Iterable


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(title: str, *column_names: str) -> None:
    print(f"\n{title}\n")
    print_row(*column_names)
    print_row(*("---" for _ in column_names))


def format_fraction(outcomes: Iterable[object]) -> str:
    """Return "TRUE_COUNT/TOTAL_COUNT" for the truth values of `outcomes`, or "-" if there are none."""
    truth_values = [bool(outcome) for outcome in outcomes]
    return f"{sum(truth_values)}/{len(truth_values)}" if truth_values else "-"
