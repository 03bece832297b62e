"""Applies an image guard to a VAE's output, for samplers that decode and save their images themselves."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from comfy.sd import VAE
from comfy_execution.utils import get_executing_context
from torch import Tensor

from ..host import pipes
from .base import ImageGuard
from .results import Finding

DECODE_METHODS = ("decode", "decode_tiled")
_RECORDS_ATTRIBUTE = "safeguard_checks"


def map_decoded_frames(decoded: Tensor, check_frames: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `check_frames` to a VAE's output of images or videos. Audio, with fewer than 4 dimensions, is unchanged."""
    if decoded.ndim < 4:
        return decoded
    frames = decoded.flatten(0, -4)
    # A pixel-space VAE outputs more than four channels, and later nodes may select any of them.
    channel_groups = frames.split(3, -1) if frames.shape[-1] > 4 else (frames,)
    checked_groups = [check_frames(group) for group in channel_groups]
    if all(checked is group for checked, group in zip(checked_groups, channel_groups, strict=True)):
        return decoded
    return torch.cat(checked_groups, -1).reshape(decoded.shape)


class DecodeCheck:
    """After each decode, `on_findings` gets the findings of all images that the executing node has decoded so far."""

    def __init__(self, guard: ImageGuard, on_findings: Callable[[list[list[Finding]]], None]) -> None:
        self.guard = guard
        self._on_findings = on_findings
        self._context: Any = None
        self._findings: list[list[Finding]] = []

    def _check_frames(self, frames: Tensor) -> Tensor:
        result = self.guard.check_images(frames)
        context = get_executing_context()
        if context is None or context != self._context:
            self._context = context
            self._findings = []
        self._findings += result.findings
        self._on_findings(self._findings)
        if result.stop_reason:
            raise ValueError(result.stop_reason)
        return result.value

    def decode_latent(self, decode: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        return map_decoded_frames(decode(*args, **kwargs), self._check_frames)


def _wrap_vae(vae: VAE, check: DecodeCheck) -> VAE:
    records = getattr(vae, _RECORDS_ATTRIBUTE, ())
    if check.guard.record in records:  # An earlier sampler has passed it on in its pipe.
        return vae
    wrapped = copy.copy(vae)
    setattr(wrapped, _RECORDS_ATTRIBUTE, (*records, check.guard.record))
    for name in DECODE_METHODS:
        setattr(wrapped, name, partial(check.decode_latent, getattr(vae, name)))
    return wrapped


def add_check(value: Any, check: DecodeCheck, node_name: str) -> Any:
    """Return a copy of `value`, a VAE or a pipe, whose VAEs apply `check`."""
    if not any(map(pipes.is_vae, pipes.get_leaves(value))):
        raise ValueError(
            f"{node_name} found no VAE in the {type(value).__name__} that it got. Put the node on the sampler's VAE "
            "input, or on a pipe that holds the VAE."
        )
    return pipes.map_leaves(value, lambda leaf: _wrap_vae(leaf, check) if pipes.is_vae(leaf) else leaf)
