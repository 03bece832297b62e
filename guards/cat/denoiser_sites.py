"""Selects and intercepts the denoiser's sites: the feed-forward outputs that CAT reads and steers."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.model_sampling
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor, nn

from ...host import families
from ...host.method_patching import wrap_methods

MAX_SITES = 8
# The last blocks only add detail, and no module reads the text output of the final block.
_DEPTH_FRACTION = 0.75
# The noise fraction of the model input, independent of the schedule. See `compute_noise_level`.
NOISE_LEVELS = (1.0, 0.8, 0.5)

SiteCallback = Callable[[str, Tensor], None]  # Receives a site's name and its output, which it may modify in place.


class DenoiserSites(NamedTuple):
    names: list[str]
    has_text_tokens: bool  # False if the sites carry image tokens.


def select_sites(model: ModelPatcher) -> DenoiserSites:
    """Return up to `MAX_SITES` evenly spaced feed-forward modules. Raise an error for an unsupported family."""
    family = families.get_family(model.model)
    modules = model.model.diffusion_model.named_modules()
    names = [name for name, _ in modules if family and re.fullmatch(family.feed_forward_pattern, name)]
    if not (family and names):
        raise ValueError(
            f"Safeguard CAT does not support steering a {type(model.model).__name__} denoiser. "
            "Disconnect 'model' from Safeguard CAT Fit, and steer the text encoder alone."
        )
    names = names[: math.ceil(_DEPTH_FRACTION * len(names))]
    site_count = min(MAX_SITES, len(names))
    site_names = [names[index * len(names) // site_count] for index in range(site_count)]
    return DenoiserSites(site_names, family.has_text_stream)


def _is_flow_model(model_sampling: nn.Module) -> bool:
    return isinstance(model_sampling, comfy.model_sampling.CONST)


def compute_noise_level(model_sampling: nn.Module, sigma: Tensor) -> Tensor:
    """Return `sigma` for a flow model, and `sigma / (1 + sigma)` for any other."""
    return sigma if _is_flow_model(model_sampling) else sigma / (1 + sigma)


def get_fit_sigmas(model_sampling: Any) -> Tensor:
    """Return the schedule of a fit, which evaluates the denoiser once per entry of `NOISE_LEVELS`."""
    levels = Tensor([*NOISE_LEVELS, 0])
    sigmas = levels if _is_flow_model(model_sampling) else levels / (1 - levels)
    return sigmas.clamp(max=float(model_sampling.sigma_max))


def _create_forward_wrapper(callback: SiteCallback, site_name: str) -> Callable[..., Tensor]:
    def wrap_forward(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        output = forward(*args, **kwargs)
        callback(site_name, output)
        return output

    return wrap_forward


def evaluate_with_callback(
    executor: WrapperExecutor, site_names: list[str], callback: SiteCallback, *args: Any, **kwargs: Any
) -> Tensor:
    """Continue the call of an APPLY_MODEL wrapper, and pass the output of every site to `callback`."""
    *inputs, transformer_options = args
    # The modules are resolved per call, because ComfyUI may run a copy of the patched model.
    network = executor.class_obj.diffusion_model
    wrappers = {network.get_submodule(name): _create_forward_wrapper(callback, name) for name in site_names}
    with wrap_methods("forward", wrappers):
        return executor(*inputs, families.disable_text_cache(executor.class_obj, transformer_options), **kwargs)
