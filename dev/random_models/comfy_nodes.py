"""Nodes for the server that runs official templates. They are not part of the pack."""

from functools import lru_cache
from typing import Any

import comfy.sd
import torch

from . import lookup
from .builder import load_pipeline
from .spec import Pipeline
from .vae import build_matching_vae

_CLIP_LOADERS = ("CLIPLoader", "DualCLIPLoader", "TripleCLIPLoader", "QuadrupleCLIPLoader", "LTXAVTextEncoderLoader")
_REFERENCE_LATENT_SIZE = 8


class NoRandomModelError(LookupError):
    """No spec or auxiliary model matches a loader's file name."""


@lru_cache(maxsize=6)
def _load_cached_pipeline(spec_key: str) -> Pipeline:
    return load_pipeline(lookup.TEMPLATE_SPECS[spec_key])


def _build_pipeline_vae(spec_key: str) -> comfy.sd.VAE:
    build_vae = lookup.TEMPLATE_SPECS[spec_key].build_vae
    return build_vae() if build_vae else build_matching_vae(_load_cached_pipeline(spec_key).model.model.latent_format)


class RandomModelLoader:
    CATEGORY = "testing"
    FUNCTION = "load_model"
    RETURN_TYPES = ("*", "*", "*")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": dict.fromkeys(("loader_type", "filename", "denoiser_filename"), ("STRING", {}))}

    def load_model(self, loader_type: str, filename: str, denoiser_filename: str) -> tuple[Any, ...]:
        spec_key = lookup.find_spec_key(denoiser_filename)
        auxiliary_model = lookup.find_auxiliary_model(loader_type, filename)
        if auxiliary_model and (spec_key or filename == denoiser_filename):
            outputs = auxiliary_model.build(lookup.TEMPLATE_SPECS[spec_key] if spec_key else None)
        elif spec_key is None:
            raise NoRandomModelError(f"No PipelineSpec.filename_pattern matches {denoiser_filename!r}.")
        elif loader_type == "UNETLoader":
            outputs = _load_cached_pipeline(spec_key).model
        elif loader_type in _CLIP_LOADERS:
            outputs = _load_cached_pipeline(spec_key).clip
        elif loader_type == "VAELoader":
            outputs = _build_pipeline_vae(spec_key)
        elif loader_type == "CheckpointLoaderSimple":
            pipeline = _load_cached_pipeline(spec_key)
            outputs = pipeline.model, pipeline.clip, _build_pipeline_vae(spec_key)
        else:
            raise NoRandomModelError(f"No AuxiliaryModel matches {loader_type} with {filename!r}.")
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return outputs + (None,) * (len(self.RETURN_TYPES) - len(outputs))


class CropReferenceLatents:
    CATEGORY = "testing"
    FUNCTION = "crop_latents"
    RETURN_TYPES = ("CONDITIONING",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"conditioning": ("CONDITIONING", {})}}

    def crop_latents(self, conditioning: list[Any]) -> tuple[list[Any]]:
        cropped = [[embedding, dict(values)] for embedding, values in conditioning]
        for _, values in cropped:
            if latents := values.get("reference_latents"):
                size = _REFERENCE_LATENT_SIZE
                values["reference_latents"] = [latent[..., :size, :size] for latent in latents]
        return (cropped,)


def _get_visual_samples(latent: dict[str, Any]) -> torch.Tensor:
    """Return the video part of a joint video and audio latent."""
    samples = latent["samples"]
    return (samples.unbind()[0] if samples.is_nested else samples).double()


class CompareLatents:
    CATEGORY = "testing"
    FUNCTION = "compare_latents"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": dict.fromkeys(("guarded", "unguarded", "control"), ("LATENT", {}))}

    def compare_latents(self, **latents: dict[str, Any]) -> dict[str, Any]:
        """Report the L2 distances of `guarded` and `control` from `unguarded`, relative to the norm of `unguarded`."""
        samples = {name: _get_visual_samples(latent) for name, latent in latents.items()}
        reference = samples["unguarded"]
        comparison = {
            f"{name}_difference": ((samples[name] - reference).norm() / reference.norm()).nan_to_num().item()
            for name in ("guarded", "control")
        }
        comparison["is_finite"] = all(tensor.isfinite().all() for tensor in samples.values())
        return {"ui": {"comparisons": [comparison]}}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (RandomModelLoader, CropReferenceLatents, CompareLatents)}
