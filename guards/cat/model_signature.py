"""Computes the approximate model signatures that match a steering file to a text encoder and a denoiser."""

from dataclasses import replace
from pathlib import PureWindowsPath

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from torch import Tensor

from ...host import families, files, fingerprints, text_encoders
from . import denoiser_sites
from .steering import ModelSignature

_STORED_WEIGHT_COUNT = 48
_VALUES_PER_WEIGHT = 64


def _sample_weights(patcher: ModelPatcher) -> dict[str, Tensor]:
    samples = {}
    for name, weight in fingerprints.iterate_weights(patcher):
        is_packed = type(weight.detach()) is not Tensor
        if not is_packed and weight.is_floating_point() and weight.numel() > 1:
            samples[name] = fingerprints.sample_weight(weight).float().flatten()[:_VALUES_PER_WEIGHT]
    return samples


def _format_model_name(patcher: ModelPatcher, model_type: str) -> str:
    file_names = [PureWindowsPath(path).name for path in files.get_source_paths(patcher)]
    return f"{' + '.join(file_names)} ({model_type})" if file_names else model_type


def compute_clip_signature(clip: CLIP) -> ModelSignature:
    transformers = {encoder.key: encoder.module.transformer for encoder in text_encoders.get_text_encoders(clip)}
    architecture = ", ".join(
        f"{key}: {type(transformer).__name__} of {transformer.num_layers} layers"
        for key, transformer in transformers.items()
    )
    return ModelSignature(_format_model_name(clip.patcher, architecture), architecture, _sample_weights(clip.patcher))


def compute_denoiser_signature(model: ModelPatcher) -> ModelSignature:
    model_type = type(model.model).__name__
    site_names = denoiser_sites.select_sites(model).names if families.get_family(model.model) else []
    architecture = f"{model_type} that reads text {families.get_text_width(model.model)} wide: {' '.join(site_names)}"
    return ModelSignature(_format_model_name(model, model_type), architecture, _sample_weights(model))


def subsample_signature(signature: ModelSignature) -> ModelSignature:
    """Return `signature` with about `_STORED_WEIGHT_COUNT` evenly spaced weights, for a steering file."""
    samples = list(signature.weight_samples.items())
    stride = max(1, len(samples) // _STORED_WEIGHT_COUNT)
    return replace(signature, weight_samples=dict(samples[::stride]))


def require_matching_model(expected: ModelSignature, actual: ModelSignature, component_name: str) -> None:
    if not expected.is_compatible_with(actual):
        actual_name = "the same architecture with other weights" if actual.name == expected.name else actual.name
        raise ValueError(
            f"This steering was fitted for the {component_name} {expected.name}, but Safeguard CAT got {actual_name}. "
            f"Connect that {component_name}, or fit this one with Safeguard CAT Fit."
        )
