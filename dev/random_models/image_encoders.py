"""Text encoder sizes that several image families share."""

from .spec import build_llm_config

TEXT_WIDTH = 32
LLM_CONFIG = build_llm_config(TEXT_WIDTH)
QWEN3_VISION_CONFIG = {"hidden_size": 32, "intermediate_size": 32, "depth": 2, "num_heads": 2}
# For `PipelineSpec.host_overrides`: shrinks the vision tower.
QWEN3_VL_OVERRIDES = {
    "comfy.text_encoders.qwen3vl.QWEN3VL_VISION": dict.fromkeys(
        ("qwen3vl_4b", "qwen3vl_8b"), QWEN3_VISION_CONFIG | {"deepstack_visual_indexes": [0]}
    )
}
