"""The result lines that list layers."""

from collections.abc import Sequence

from ...utils.result_lines import ResultLine, create_line

_MAX_NAME_COUNT = 12


def format_layer_names(heading: str, names: Sequence[str]) -> list[ResultLine]:
    labels = list(names[:_MAX_NAME_COUNT])
    if len(names) > _MAX_NAME_COUNT:
        labels.append(f"and {len(names) - _MAX_NAME_COUNT} more")
    return [create_line(heading), create_line(", ".join(labels))]


def format_search_summary(names: Sequence[str], layer_count: int) -> list[ResultLine]:
    return format_layer_names(f"{len(names)} of {layer_count} layers:", names)
