"""Builds the host's model and CLIP objects from a `PipelineSpec`, with seeded random weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import comfy.model_patcher
import comfy.sd
import torch
from comfy import model_base, model_management
from comfy.supported_models_base import BASE, ClipTarget

from .spec import Pipeline, PipelineSpec


@torch.no_grad()
def randomize_weights(module: torch.nn.Module, seed: int) -> None:
    """Fill every tensor that a checkpoint would contain, keeping activations near unit variance."""
    generator = torch.Generator().manual_seed(seed)
    embedding_ids = {id(layer.weight) for layer in module.modules() if isinstance(layer, torch.nn.Embedding)}
    buffers = [(name, tensor) for name, tensor in module.named_buffers() if name.endswith("pos_embed")]
    for name, tensor in [*module.named_parameters(), *buffers]:
        if id(tensor) in embedding_ids and tensor.numel() > 10**8:
            # SD3's T5 embedding would take 260 MB. Overlapping windows on one vector are as good as independent rows.
            vector = torch.randn(sum(tensor.shape), generator=generator).to(tensor)
            tensor.data = vector.as_strided(tensor.shape, (1, 1))
            continue
        values = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim == 1 and name.endswith(("weight", "scale")):
            values = 1 + 0.1 * values
        elif not name.endswith("weight"):
            values *= 0.1
        elif id(tensor) not in embedding_ids:
            values *= tensor[0].numel() ** -0.5
        tensor.copy_(values)


def build_random_patcher(network: torch.nn.Module) -> comfy.model_patcher.ModelPatcher:
    """Randomize the weights of an auxiliary `network`, and return its `ModelPatcher`."""
    randomize_weights(network, seed=4)
    load_device = model_management.get_torch_device()
    return comfy.model_patcher.ModelPatcher(network.eval(), load_device, model_management.unet_offload_device())


@contextmanager
def _override_host(spec: PipelineSpec) -> Iterator[None]:
    with ExitStack() as stack:
        for target, value in spec.host_overrides.items():
            stack.enter_context(mock.patch(target, value))
        yield


def build_model_config(spec: PipelineSpec) -> BASE:
    with _override_host(spec):
        config = spec.config_class(spec.denoiser)
    device = model_management.get_torch_device()
    supported_dtypes = config.supported_inference_dtypes
    dtype = spec.dtype or model_management.unet_dtype(device, supported_dtypes=supported_dtypes)
    config.set_inference_dtype(dtype, model_management.unet_manual_cast(dtype, device, supported_dtypes))
    return config


def _load_model(spec: PipelineSpec, disable_dynamic: bool = False) -> comfy.model_patcher.ModelPatcher:
    config = build_model_config(spec)
    # Some constructors draw from the global generator.
    with torch.random.fork_rng(devices=[]), _override_host(spec):
        if spec.v_prediction:
            model = model_base.BaseModel(config, model_base.ModelType.V_PREDICTION)
        else:
            model = config.get_model({})
    randomize_weights(model.diffusion_model, spec.seed)
    if spec.initialize_buffers:
        spec.initialize_buffers(model.diffusion_model)
    offload_device = model_management.unet_offload_device()
    patcher = comfy.model_patcher.ModelPatcher(
        model.to(offload_device), model_management.get_torch_device(), offload_device
    )
    # `clone(force_deepcopy=True)` loads the model again through this, and passes `disable_dynamic`.
    patcher.cached_patcher_init = (_load_model, (spec,))
    return patcher


def _load_clip(spec: PipelineSpec) -> comfy.sd.CLIP:
    def build_encoder(**options: Any) -> torch.nn.Module:
        encoder = spec.encoder_class(**options)
        randomize_weights(encoder, spec.seed + 1)
        return encoder

    configs = {f"{name}_model_config": config for name, config in spec.encoders.items()}
    with torch.random.fork_rng(devices=[]), _override_host(spec):
        clip = comfy.sd.CLIP(
            ClipTarget(spec.tokenizer_class, build_encoder),
            tokenizer_data=spec.tokenizer_data(),
            model_options={"dtype": spec.dtype} | configs,
        )
    clip.patcher.cached_patcher_init = (lambda disable_dynamic=False: _load_clip(spec).patcher, ())
    return clip


@torch.inference_mode()  # as loader nodes run, so that the cached weights do not depend on the first caller's mode
def load_pipeline(spec: PipelineSpec) -> Pipeline:
    return Pipeline(
        _load_model(spec),
        _load_clip(spec) if spec.encoder_class else None,
        spec.latent_shape,
        audio_latent_shape=spec.audio_latent_shape,
        max_batch_size=spec.max_batch_size,
        build_conditioning_values=spec.build_conditioning_values,
    )
