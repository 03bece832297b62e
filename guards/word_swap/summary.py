"""The result lines of Word Swap. The replaced words are in each line's hidden part."""

from typing import Any

from ...utils.result_lines import ALERT, CLEAN, ResultLine, create_line


def format_swap_summary(report: dict[str, Any]) -> list[ResultLine]:
    if not report["words"]:
        return [create_line("The prompt asks for no offensive text.", CLEAN)]
    lines = [create_line(f'"{entry["substitute"]}" replaces', ALERT, entry["word"]) for entry in report["words"]]
    if "why" in report:
        return [*lines, create_line(f"The prompt was rewritten: {report['why']}.")]
    return [*lines, create_line(f"Text layers: {len(report['layers'])}.")]
