"""`host_overrides` that shrink the vision towers inside text encoders, which ignore the encoder's config."""

from typing import Any

from comfy.text_encoders.qwen_vl import Qwen2VLVisionTransformer


def _build_qwen25_vision_tower(**options: Any) -> Any:
    dimensions = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_layers": 1}
    return Qwen2VLVisionTransformer(**options | dimensions)


QWEN25_VL_OVERRIDES = {"comfy.text_encoders.qwen_vl.Qwen2VLVisionTransformer": _build_qwen25_vision_tower}
