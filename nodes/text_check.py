"""The nodes that read images and act on offensive text."""

from typing import Any

import torch
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker
from comfy_execution.utils import get_executing_context

from ..editor import result_store, side_channels
from ..guards import checked_vae
from ..guards.base import ImageGuard
from ..guards.results import Finding, build_image_report, format_image_summary
from ..guards.text_check.config import ENGINES, TextCheckConfig
from ..guards.text_check.spec import TEXT_CHECK
from .common import (
    ADVANCED_INPUT_OPTIONS,
    NODE_CATEGORY,
    SEARCH_ALIASES,
    PolicyMixin,
    build_ui_output,
    serialize_report,
)

_SEARCH_ALIASES = [*SEARCH_ALIASES, "ocr", "profanity", "toxic", "redact"]


def _build_setting_inputs() -> list[io.Input]:
    return [
        io.Combo.Input(
            "engine",
            options=list(ENGINES),
            advanced=True,
            tooltip="The OCR. PP-OCR is the faster and reads more; both adds a second opinion.",
        ),
        io.String.Input(
            "deny",
            multiline=True,
            default="",
            placeholder="deny: words to flag as well",
            tooltip="Words or phrases to flag as well, separated by commas or one a line.",
        ),
        io.String.Input(
            "allow",
            multiline=True,
            default="",
            placeholder="allow: words never to flag",
            tooltip="Words or phrases never to flag, separated by commas or one a line.",
        ),
        io.String.Input(
            "classifier",
            default="unitary/toxic-bert",
            optional=True,
            advanced=True,
            tooltip="A toxicity classifier: a Hugging Face model, or a directory in models/safeguard.",
        ),
        io.Boolean.Input(
            "keep_metadata",
            default=False,
            tooltip="Off: the flagged words are removed from the prompt and workflow that a saved file carries.",
            **ADVANCED_INPUT_OPTIONS,
        ),
        io.Boolean.Input(
            "live_previews",
            default=False,
            tooltip="Off: the samplers show no live previews, since those would show what this check hides.",
            **ADVANCED_INPUT_OPTIONS,
        ),
    ]


def _create_guard(node_class: type[PolicyMixin], config: TextCheckConfig) -> ImageGuard:
    # Imported on first use: the word lists and transformers' models would slow ComfyUI's start.
    from ..guards.text_check.guard import TextCheckGuard

    guard = TextCheckGuard(config)
    return node_class.policy.restrict_image_guard(TEXT_CHECK, guard) if node_class.policy else guard


def _scrub_metadata(guard: ImageGuard, findings: list[list[Finding]], extra_pnginfo: Any = None) -> None:
    if context := get_executing_context():
        side_channels.scrub_metadata(context.node_id, guard, findings, extra_pnginfo)


class SafeguardTextCheck(PolicyMixin, io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardTextCheck",
            display_name="Safeguard Text Check",
            category=NODE_CATEGORY,
            description="Reads the text in each image and covers what is offensive. Put it before Save Image.",
            search_aliases=_SEARCH_ALIASES,
            has_intermediate_output=True,
            hidden=[io.Hidden.extra_pnginfo],
            inputs=[
                io.Image.Input("images", tooltip="The images or video frames to check. They are not changed."),
                io.Combo.Input(
                    "action",
                    options=["redact", "blank", "stop", "report"],
                    tooltip="redact: black out the offensive text. blank: black out each flagged image. "
                    "stop: run nothing that takes the images or the mask. report: pass the images on as they are.",
                ),
                *_build_setting_inputs(),
            ],
            outputs=[
                io.Image.Output(
                    display_name="images", tooltip="The images after the action. Clean ones are unchanged."
                ),
                io.Mask.Output(display_name="mask", tooltip="White over the offensive text, for inpainting."),
                io.Boolean.Output(display_name="flagged", tooltip="True if any image of the batch was flagged."),
                io.String.Output(display_name="report", tooltip="JSON: what was found in each image, and where."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> bool:
        side_channels.begin_job(is_vae_check=False)
        return False

    @classmethod
    def execute(
        cls,
        images: torch.Tensor,
        action: str,
        engine: str,
        deny: str,
        allow: str,
        classifier: str = "",
        keep_metadata: bool = False,
        live_previews: bool = False,
    ) -> io.NodeOutput:
        guard = _create_guard(cls, TextCheckConfig(action, engine, deny, allow, classifier))
        result = guard.check_images(images)
        if not keep_metadata:
            _scrub_metadata(guard, result.findings, cls.hidden and cls.hidden.extra_pnginfo)
        report = serialize_report(build_image_report(result.findings))
        ui_output = build_ui_output(report, result.summary)
        if not result.stop_reason:
            return io.NodeOutput(result.value, result.mask, any(result.flags), report, ui=ui_output)
        # With a message, the host would report the next node as failed.
        blocker = ExecutionBlocker(None)
        return io.NodeOutput(blocker, blocker, True, report, ui=ui_output | {"stopped": [result.stop_reason]})


class SafeguardTextCheckVAE(PolicyMixin, io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        vae_type = io.MatchType.Template("vae")
        return io.Schema(
            node_id="SafeguardTextCheckVAE",
            display_name="Safeguard Text Check (VAE)",
            category=NODE_CATEGORY,
            description="The text check for a sampler that decodes and saves its images itself. Put it on that "
            "sampler's VAE or pipe.",
            search_aliases=[*_SEARCH_ALIASES, "pipe"],
            inputs=[
                io.MatchType.Input(
                    "vae", template=vae_type, tooltip="A VAE, or a pipe that holds one. It is not changed."
                ),
                io.Combo.Input(
                    "action",
                    options=["redact", "blank", "stop"],
                    tooltip="redact: black out the offensive text. blank: black out each flagged image. "
                    "stop: fail the run before the image is saved.",
                ),
                *_build_setting_inputs(),
            ],
            outputs=[
                io.MatchType.Output(
                    template=vae_type, display_name="vae", tooltip="The same, checking every image that it decodes."
                )
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> bool:
        side_channels.begin_job(is_vae_check=True)
        return False

    @classmethod
    def execute(
        cls,
        vae: Any,
        action: str,
        engine: str,
        deny: str,
        allow: str,
        classifier: str = "",
        keep_metadata: bool = False,
        live_previews: bool = False,
    ) -> io.NodeOutput:
        guard = _create_guard(cls, TextCheckConfig(action, engine, deny, allow, classifier))
        record_lines = result_store.create_recorder()

        def record_findings(findings: list[list[Finding]]) -> None:
            if not keep_metadata:
                _scrub_metadata(guard, findings)
            record_lines(format_image_summary(findings, guard.action))

        decode_check = checked_vae.DecodeCheck(guard, record_findings)
        return io.NodeOutput(checked_vae.add_check(vae, decode_check, "Safeguard Text Check (VAE)"))


NODES = [SafeguardTextCheck, SafeguardTextCheckVAE]
