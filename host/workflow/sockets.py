"""Classifies nodes by their sockets' names and types, so that the analysis applies to any pack's nodes."""

from collections.abc import Iterable
from functools import lru_cache

from .graph import NodeSpec

MODEL = "MODEL"
CLIP = "CLIP"
VAE = "VAE"
CONDITIONING = "CONDITIONING"
IMAGE_TYPES = ("IMAGE", "VIDEO")
# No image can be reconstructed from these.
PRIMITIVE_TYPES = ("STRING", "INT", "FLOAT", "BOOLEAN", "COMBO", "SIGMAS", "AUDIO")

_SEED_INPUTS = frozenset(("seed", "noise_seed", "seed_num"))
_SCHEDULE_INPUTS = frozenset(
    ("steps", "num_steps", "num_inference_steps", "sampling_steps", "cfg", "guidance_scale", "sampler_name")
)


@lru_cache(maxsize=4096)
def is_negative(socket: str) -> bool:
    """`cond2` is the middle prompt of Dual CFG Guider. Some packs name outputs CONDITIONING+ and CONDITIONING-."""
    name = socket.lower()
    return "negative" in name or name in ("neg", "cond2", "uncond") or name.endswith("-")


def is_prompt_field(socket: str) -> bool:
    """Return whether the name of a STRING input says that it holds a prompt, positive or negative."""
    return any(word in socket.lower() for word in ("prompt", "positive", "negative"))


def is_refiner(socket: str) -> bool:
    return "refiner" in socket.lower()


def select_counterparts(sockets: Iterable[str], reference: str) -> list[str]:
    """Return those of `sockets` that belong with the socket named `reference`, or all if their names do not differ.

    Apply ControlNet carries the positive and the negative prompt side by side, and an SDXL pipe a base and a refiner.
    """
    selected = list(sockets)
    for predicate in (is_refiner, is_negative) if len(selected) > 1 else ():
        selected = [name for name in selected if predicate(name) == predicate(reference)] or selected
    return selected


def has_seed(spec: NodeSpec) -> bool:
    return not _SEED_INPUTS.isdisjoint(spec.inputs)


def has_sampling_settings(spec: NodeSpec) -> bool:
    """A node that outputs `steps` again only stores the settings."""
    stores_settings = "steps" in map(str.lower, spec.output_names)
    return has_seed(spec) and not _SCHEDULE_INPUTS.isdisjoint(spec.inputs) and not stores_settings


def has_prompt_fields(spec: NodeSpec) -> bool:
    return any(is_prompt_field(name) for name, socket_type in spec.inputs.items() if socket_type == "STRING")


def is_model_patch(spec: NodeSpec) -> bool:
    """Return whether a node that takes a MODEL takes no other part of a checkpoint, unlike one that packs a pipe."""
    return not spec.has_input_type(CLIP, VAE, CONDITIONING)


def has_sampled_output(spec: NodeSpec) -> bool:
    """A guider counts, since it is the node that takes the model."""
    return spec.has_output_type("LATENT", "GUIDER", *IMAGE_TYPES) and not spec.is_remote
