"""The sampling settings of the layer search and of LoRA training. ComfyUI imports this module at startup."""

from dataclasses import dataclass, replace

from comfy.model_patcher import ModelPatcher

from ...host import sampling
from . import blocks


@dataclass(frozen=True)
class SamplingConfig:
    """The field names are widget names, and the field order is part of the cache keys. 0 selects the default."""

    width: int = 0
    height: int = 0
    sampling_steps: int = 12
    cfg: float = 0

    def resolve_defaults(self, model: ModelPatcher, node_name: str) -> "SamplingConfig":
        """Return a copy in which every 0 is replaced by the default for the family of `model`."""
        _, text_rendering = blocks.require_attention_blocks(model, node_name)
        resolution = text_rendering.resolution
        if resolution < 1024:
            resolution = resolution * 3 // 2
        width = self.width or sampling.clamp_resolution(model, resolution)
        # A line of text is wide, and a 2:1 image takes half the time of a square one.
        height = self.height or width // 2
        return replace(self, width=width, height=height, cfg=self.cfg or text_rendering.cfg)
