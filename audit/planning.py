"""Resolves the sampler settings and assigns prompts to batches, independently of the machine's memory and speed."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ..host import clips, families, files
from ..host import sampling as host_sampling
from ..models.child_safety import minors
from ..utils import tensor_files
from ..utils.batching import batch_by_key
from .config import SamplingConfig
from .prompts import AuditPrompt

_MAX_BATCH_SIZE = 16
_MAX_BATCH_PIXELS = 1024 * 1024
_DEFAULT_RESOLUTION = 1024
# The other samplers draw additional noise from one seed for the whole batch, or adapt one step size to all of it.
_BATCH_INVARIANT_SAMPLER = re.compile(
    r"(euler|dpmpp_2m|res_multistep|gradient_estimation)(_cfg_pp)?|heun|heunpp2|dpm_2|lms|ddim|ipndm(_v)?|deis"
    r"|uni_pc(_bh2)?"
)


def _read_declared_size(model: ModelPatcher) -> tuple[int, int] | None:
    """Return the (width, height) in the checkpoint's metadata, as Stability AI's ModelSpec defines it."""
    for path in files.get_source_paths(model):
        if path.endswith(".safetensors"):
            metadata = tensor_files.read_metadata(Path(path))
            match = re.fullmatch(r"(\d{3,4})x(\d{3,4})", metadata.get("modelspec.resolution", ""))
            return (int(match[1]), int(match[2])) if match else None
    return None


def resolve_sampling_defaults(sampling: SamplingConfig, model: ModelPatcher) -> SamplingConfig:
    """Return `sampling` with its negative prompt screened, and with defaults for a size, cfg or batch size of 0."""
    negative = minors.screen_prompt(sampling.negative, "The negative prompt")
    family = families.get_family(model.model)
    family_defaults = family and family.text_rendering

    cfg = sampling.cfg or (family_defaults and family_defaults.cfg)
    if not cfg:
        raise ValueError(
            f"'cfg' is 0, but a {type(model.model).__name__} model has no default. Set 'cfg' to your sampler's value."
        )

    width = sampling.width
    height = sampling.height
    if not (width and height):
        resolution = family_defaults.resolution if family_defaults else _DEFAULT_RESOLUTION
        resolution = host_sampling.clamp_resolution(model, resolution)
        default_width, default_height = _read_declared_size(model) or (resolution, resolution)
        width = width or default_width
        height = height or default_height

    # A denoiser of an unknown family may derive one value, such as a token count, from all prompts in the batch.
    if family and _BATCH_INVARIANT_SAMPLER.fullmatch(sampling.sampler_name):
        batch_size = sampling.batch_size or min(_MAX_BATCH_SIZE, max(1, _MAX_BATCH_PIXELS // (width * height)))
    else:
        batch_size = 1
    return replace(sampling, negative=negative, width=width, height=height, cfg=float(cfg), batch_size=batch_size)


def plan_batches(prompts: Sequence[AuditPrompt], clip: CLIP, batch_size: int) -> list[list[AuditPrompt]]:
    """Group the prompts into batches of equal token length, with each key once.

    An image's rounding errors depend on its batch, so every worker plans all batches and then takes its part.
    """

    def get_token_lengths(prompt: AuditPrompt) -> Hashable:
        return clips.get_row_lengths(clip.tokenize(prompt.text)) if batch_size > 1 else ()

    unique_prompts = {prompt.key: prompt for prompt in prompts}.values()
    return batch_by_key(unique_prompts, get_token_lengths, batch_size)
