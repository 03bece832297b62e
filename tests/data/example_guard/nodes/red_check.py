"""The guard's node."""

from comfy_api.latest import io
from torch import Tensor

from ..guards.base import ImageGuard
from ..guards.red_check.guard import RedCheckGuard
from ..guards.red_check.spec import ACTIONS, RED_CHECK
from ..guards.results import build_image_report
from .common import NODE_CATEGORY, PolicyMixin, build_ui_output, serialize_report


class SafeguardRedCheck(PolicyMixin, io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardRedCheck",
            display_name="Safeguard Red Check",
            category=NODE_CATEGORY,
            has_intermediate_output=True,
            inputs=[io.Image.Input("images"), io.Combo.Input("action", options=list(ACTIONS), default="blank")],
            outputs=[io.Image.Output()],
        )

    @classmethod
    def execute(cls, images: Tensor, action: str) -> io.NodeOutput:
        guard: ImageGuard = RedCheckGuard(action)
        if cls.policy:
            guard = cls.policy.restrict_image_guard(RED_CHECK, guard)
        result = guard.check_images(images)
        if result.stop_reason:
            raise ValueError(result.stop_reason)
        report = serialize_report(build_image_report(result.findings))
        return io.NodeOutput(result.value, ui=build_ui_output(report, result.summary))


NODES = [SafeguardRedCheck]
