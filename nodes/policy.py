"""The node that a policy inserts into each graph. It is registered only on a server that has a policy."""

from typing import Any

from comfy_api.latest import io

from ..policy.bootstrap import CLOSED_MESSAGE
from .common import NODE_CATEGORY, PolicyMixin


class SafeguardPolicyPicture(PolicyMixin, io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardPolicyPicture",
            category=f"{NODE_CATEGORY}/policy",
            description="The server's safety policy adds this node by itself.",
            is_dev_only=True,
            inputs=[io.AnyType.Input("value"), io.Boolean.Input("lenient", optional=True)],
            outputs=[io.AnyType.Output()],
        )

    @classmethod
    def execute(cls, value: Any, lenient: bool = False) -> io.NodeOutput:
        if not cls.policy:
            raise RuntimeError(CLOSED_MESSAGE)
        return io.NodeOutput(cls.policy.check_value(value, lenient))
