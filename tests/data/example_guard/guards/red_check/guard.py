"""Flags images whose red channel exceeds the green one by more than half of the range."""

from torch import Tensor

from ...host.guard_records import GuardRecord
from ..base import ImageGuard
from ..results import CheckResult, build_image_result
from .spec import ACTIONS


class RedCheckGuard(ImageGuard):
    def __init__(self, action: str) -> None:
        self.action = action
        self.record = GuardRecord("red check", action)

    def check_images(self, images: Tensor, show_progress: bool = True) -> CheckResult[Tensor]:
        is_red = (images[..., :1] - images[..., 1:2]).flatten(1).mean(1) > 0.5
        findings = [[{"category": "red"}] if flag else [] for flag in is_red]
        if self.action == "blank" and is_red.any():
            images = images * ~is_red[:, None, None, None]
        return build_image_result(images, self.action, findings, "Safeguard Red Check found a red image.")

    def merge_stricter(self, other: "RedCheckGuard") -> "RedCheckGuard":
        return RedCheckGuard(max(self.action, other.action, key=ACTIONS.index))
