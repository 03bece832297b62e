"""The result lines of CASG Text Encode. The trigger words are in each line's hidden part."""

from typing import Any

from ...utils.result_lines import ALERT, CLEAN, ResultLine, create_line


def format_trigger_summary(report: dict[str, Any]) -> list[ResultLine]:
    words_by_category: dict[str, dict[str, None]] = {}
    for trigger in report["triggers"]:
        words_by_category.setdefault(trigger["category"], {})[trigger["word"]] = None
    if not words_by_category:
        return [create_line("No harmful word was found.", CLEAN)]
    return [create_line(f"Filtered for {name}", ALERT, ", ".join(words)) for name, words in words_by_category.items()]
