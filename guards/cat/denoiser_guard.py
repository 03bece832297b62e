"""Steers the denoiser during one sampling run."""

from typing import Any
from uuid import UUID

import comfy.utils
import torch
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from ...host import families
from ...host.families import TextPosition
from . import denoiser_sites
from .locator import TokenLocator
from .steering import DenoiserMaps
from .transport import SteeringStrength, Transport, compute_masked_mean

TriggerFlags = dict[UUID, list[bool]]  # By the `uuid` of a conditioning: whether to steer each image of its batch.


class _DeviceState:
    """Copies of a run's tensors on one device."""

    def __init__(self, run: "DenoiserRun", device: torch.device) -> None:
        self.transports = {name: transport.to(device) for name, transport in run.maps.transports.items()}
        self.noise_levels = torch.tensor(run.maps.noise_levels, device=device)
        self.locator = run.locator.to(device)
        self.trigger_flags = {uuid: torch.tensor(flags, device=device) for uuid, flags in run.trigger_flags.items()}

    def build_batch_mask(self, uuids: list[UUID], latent: Tensor) -> Tensor:
        """Return whether to steer each row of `latent`, which holds an equal number of images per entry of `uuids`."""
        image_count = len(latent) // len(uuids)
        default_flags = torch.zeros(1, dtype=torch.bool, device=latent.device)
        flags = [self.trigger_flags.get(uuid, default_flags) for uuid in uuids]
        return torch.cat([comfy.utils.repeat_to_batch_size(cond_flags, image_count) for cond_flags in flags])


class _SteeringCallback:
    """Shifts the sites' outputs in place during one evaluation, without synchronizing with the device."""

    def __init__(
        self,
        transports: dict[str, Transport],
        strength: SteeringStrength,
        batch_mask: Tensor,
        token_mask: Tensor | None,
        text_offset: int,
    ) -> None:
        self.transports = transports
        self.strength = strength
        self.batch_mask = batch_mask[:, None, None]
        self.token_mask = token_mask
        self.text_offset = text_offset
        self.visited_sites: list[str] = []

    def __call__(self, site_name: str, output: Tensor) -> None:
        self.visited_sites.append(site_name)
        tokens = output
        if self.token_mask is not None:
            tokens = output[:, self.text_offset : self.text_offset + self.token_mask.shape[1]]
        means = compute_masked_mean(tokens, self.token_mask)
        shifts = self.transports[site_name].compute_token_shifts(tokens, means, self.strength)
        tokens += torch.where(self.batch_mask, shifts, 0)


class DenoiserRun:
    """The state of one sampling run. `apply_model` is its APPLY_MODEL wrapper."""

    def __init__(
        self, maps: DenoiserMaps, locator: TokenLocator, strength: SteeringStrength, trigger_flags: TriggerFlags
    ) -> None:
        self.maps = maps
        self.locator = locator
        self.strength = strength
        self.trigger_flags = trigger_flags
        self.device_states: dict[torch.device, _DeviceState] = {}
        self.has_reached_sites: bool | None = None  # None until a prompt to steer is evaluated.

    def apply_model(
        self,
        executor: WrapperExecutor,
        latent: Tensor,
        sigma: Tensor,
        c_concat: Tensor | None,
        context: Tensor,
        control: Any,
        transformer_options: dict[str, Any],
        **kwargs: Any,
    ) -> Tensor:
        inputs = (latent, sigma, c_concat, context, control, transformer_options)
        uuids = transformer_options["uuids"]
        if self.trigger_flags.keys().isdisjoint(uuids):
            return executor(*inputs, **kwargs)
        if self.maps.has_text_tokens and kwargs.get("ref_contexts"):
            raise ValueError(
                "Safeguard CAT cannot locate the prompt's tokens among this model's reference images. "
                "Disconnect 'model' from Safeguard CAT, and steer the text encoder alone."
            )
        if latent.device not in self.device_states:
            self.device_states[latent.device] = _DeviceState(self, latent.device)
        state = self.device_states[latent.device]

        noise_level = denoiser_sites.compute_noise_level(executor.class_obj.model_sampling, sigma[0])
        level_index = (state.noise_levels - noise_level).abs().argmin(0, keepdim=True)
        transports = {name: stack.select_level(level_index) for name, stack in state.transports.items()}

        family = families.get_family(executor.class_obj)
        position = family.locate_text(kwargs) if family else TextPosition()
        token_mask = None
        if self.maps.has_text_tokens:
            token_mask = state.locator.compute_token_mask(context[:, position.first_token :])
        batch_mask = state.build_batch_mask(uuids, latent)
        text_offset = position.offset + position.first_token
        callback = _SteeringCallback(transports, self.strength, batch_mask, token_mask, text_offset)
        denoised = denoiser_sites.evaluate_with_callback(executor, list(transports), callback, *inputs, **kwargs)
        self.has_reached_sites = bool(self.has_reached_sites or callback.visited_sites)
        return denoised

    def require_effect(self) -> None:
        """Raise an error if the prompt was evaluated, and no evaluation ran a steered module."""
        if self.has_reached_sites is False:
            raise RuntimeError(
                "Safeguard CAT's steering did not reach the denoiser, because another node skips or replaces its "
                "feed-forward modules. Remove that node, or fit a steering for the text encoder alone."
            )
