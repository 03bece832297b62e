"""The constants and helpers that the nodes share."""

import json
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar

from comfy_api.latest import io, ui
from torch import Tensor

from ..guards.base import ConfigT, GuardSpec
from ..utils.result_lines import ResultLine, create_line

if TYPE_CHECKING:
    from ..policy.guard_set import GuardSet


NODE_CATEGORY = "safeguard"
SEARCH_ALIASES = ["safety", "nsfw", "censor"]
ADVANCED_INPUT_OPTIONS: dict[str, Any] = {"optional": True, "advanced": True}
APPLIED_BY_POLICY_UI = {"summary": [create_line("This server's policy applies this guard, with its own settings.")]}
CategoriesSocket = io.Custom("SAFEGUARD_CATEGORIES")


class PolicyMixin:
    """For a node that follows the server's policy.

    Such a node still lists `io.ComfyNode` among its bases, since ComfyUI Manager's scanner finds nodes by that.
    """

    policy: ClassVar["GuardSet | None"] = None  # set by `discovery.bind_policy` if a policy is in force

    @classmethod
    def get_enforced_section(cls, guard: GuardSpec[ConfigT]) -> ConfigT | None:
        """Return the policy's section for `guard` if the policy applies it. The node must not apply it again."""
        return cls.policy.get_enabled_section(guard) if cls.policy else None


def build_config(config_class: Any, widgets: dict[str, Any]) -> Any:
    """Return an instance of the dataclass `config_class`, from the widgets that are named like its fields."""
    return config_class(**{field.name: widgets[field.name] for field in fields(config_class) if field.name in widgets})


def serialize_report(report: dict[str, Any]) -> str:
    return json.dumps(report, ensure_ascii=False, allow_nan=False)


def build_ui_output(report: str, summary: list[ResultLine]) -> dict[str, Any]:
    return {"text": [report], "summary": summary}


def save_charts(charts: Tensor) -> list[ResultLine]:
    """Return summary lines. Under the node's `images`, scripts and the gallery would take the charts for results."""
    return [{"chart": dict(saved_file)} for saved_file in ui.PreviewImage(charts).values]
