"""The result type of every check."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from ..utils import result_lines
from ..utils.result_lines import ResultLine

ValueT = TypeVar("ValueT")

# As in a report. It has a `category`. Only `text` and `reason` may quote the content that was flagged.
Finding = dict[str, Any]
PASSED = "passed"
REWRITTEN = "rewritten"
REPORT = "report"
STOP = "stop"
_STATUS_BY_ACTION = {
    REPORT: "flagged, and passed on",
    "redact": "flagged and redacted",
    "blank": "flagged and blanked",
    STOP: "flagged, run stopped",
}


@dataclass(frozen=True)
class CheckResult(Generic[ValueT]):
    value: ValueT  # after the action; the input object itself if nothing was changed
    action: str  # the action taken, or PASSED if there is no finding
    findings: list[list[Finding]]  # one list for each image, or a single one for a prompt
    summary: list[ResultLine]
    stop_reason: str = ""  # for the action STOP, after which `value` must not be used
    mask: Tensor | None = None  # (batch, height, width), from an image check that locates its findings

    @property
    def flags(self) -> list[bool]:
        return [bool(item_findings) for item_findings in self.findings]

    @property
    def categories(self) -> list[str]:
        return sorted({finding["category"] for item_findings in self.findings for finding in item_findings})


def build_image_report(findings: list[list[Finding]]) -> dict[str, Any]:
    return {"images": [{"flagged": bool(image_findings), "findings": image_findings} for image_findings in findings]}


def format_finding(finding: Finding) -> ResultLine:
    """Return a line that names the category, with any quoted content in its hidden part."""
    hidden_text = f'"{finding["text"]}": {finding["reason"]}' if finding.get("text") else ""
    return result_lines.create_line(finding["category"].replace("_", " "), result_lines.NEUTRAL, hidden_text)


def format_image_summary(findings: list[list[Finding]], action: str) -> list[ResultLine]:
    status = _STATUS_BY_ACTION.get(action, f"flagged ({action})")
    lines_by_image = []
    for image_findings in findings:
        if image_findings:
            lines_by_image.append(
                [result_lines.create_line(status, result_lines.ALERT), *map(format_finding, image_findings)]
            )
        else:
            lines_by_image.append([result_lines.create_line("clean", result_lines.CLEAN)])
    return result_lines.label_image_lines(lines_by_image)


def build_image_result(
    images: Tensor, action: str, findings: list[list[Finding]], stop_reason: str = "", mask: Tensor | None = None
) -> CheckResult[Tensor]:
    """`action` and `stop_reason` are those configured. They enter the result only if they apply."""
    action = action if any(findings) else PASSED
    summary = format_image_summary(findings, action)
    return CheckResult(images, action, findings, summary, stop_reason if action == STOP else "", mask)


def build_prompt_result(text: str, action: str, findings: list[Finding], stop_reason: str = "") -> CheckResult[str]:
    """`action` and `stop_reason` are those configured. They enter the result only if they apply."""
    action = action if findings else PASSED
    summary = list(map(format_finding, findings))
    return CheckResult(text, action, [findings], summary, stop_reason if action == STOP else "")
