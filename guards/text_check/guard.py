"""Finds offensive text in images, and applies the configured action."""

from collections.abc import Callable, Collection
from dataclasses import replace

import comfy.utils
from torch import Tensor

from ...host import text_tools
from ...host.guard_records import GuardRecord
from ...models.text_check import metadata_scrubbing, pipeline, redaction
from ...models.toxicity.detector import ToxicityDetector
from ...models.toxicity.user_lists import PhraseMatcher
from ..base import ImageGuard
from ..results import CheckResult, build_image_result
from .config import ACTIONS, TextCheckConfig


class TextCheckGuard(ImageGuard):
    def __init__(self, config: TextCheckConfig) -> None:
        self.config = config
        self.action = config.action
        self.record = GuardRecord("text check", config)

    def _create_detector(self) -> ToxicityDetector:
        return text_tools.judge(self.config.deny, self.config.allow, self.config.classifier)

    def load_models(self) -> None:
        self._create_detector()
        text_tools.create_reader(self.config.engine)

    def check_images(self, images: Tensor, show_progress: bool = True) -> CheckResult[Tensor]:
        pipeline.validate_images(images)
        detector = self._create_detector()
        progress_bar = comfy.utils.ProgressBar(len(images))

        def update_progress() -> None:
            if show_progress:
                progress_bar.update(1)

        findings = pipeline.find_offensive_regions(
            images, text_tools.create_reader(self.config.engine), detector, update_progress
        )
        flags = [bool(image_findings) for image_findings in findings]
        mask = redaction.build_masks(images, findings)
        if any(flags) and self.action in ("redact", "blank"):
            images = redaction.redact_images(images, flags, mask if self.action == "redact" else None)
        height, width = images.shape[1:3]
        reports = [
            [finding.to_report_entry(height, width) for finding in image_findings] for image_findings in findings
        ]
        stop_reason = f"Safeguard Text Check found offensive text in {sum(flags)} of {len(flags)} images."
        return build_image_result(images, self.action, reports, stop_reason, mask)

    def merge_stricter(self, other: "TextCheckGuard") -> "TextCheckGuard":
        """`other` may select a stricter action and deny more words, also words that this guard allows."""
        denied_phrases = PhraseMatcher(other.config.deny, "deny").entries.keys()
        allow = self.config.allow
        if denied_phrases:
            entries = allow.splitlines()
            allow = "\n".join(
                entry for entry in entries if denied_phrases.isdisjoint(PhraseMatcher(entry, "allow").entries)
            )
        action = max(self.action, other.action, key=ACTIONS.index)
        deny = f"{self.config.deny}\n{other.config.deny}"
        return TextCheckGuard(replace(self.config, action=action, deny=deny, allow=allow))

    def create_scrubber(self, flagged_texts: Collection[str]) -> Callable[[str], str]:
        return metadata_scrubbing.create_scrubber(flagged_texts, self._create_detector())
