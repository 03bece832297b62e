"""Runs the demo model inside this process with the stock nodes, for tests and benchmarks.

Call `dev.comfyui.import_host` before importing this module.
"""

from typing import Any

import comfy.utils
import nodes
import torch
from comfy_extras.nodes_cond import T5TokenizerOptions
from torch import Tensor

from ...utils.batching import batch_indices_by_key
from . import graphs, model
from .network import SD3_LATENT_CHANNELS
from .rendering import HEIGHT, WIDTH, Scene, recognize_scene

Conditioning = list[Any]

DEFAULT_BATCH_SIZE = 24


def _build_empty_latent(batch_size: int) -> dict[str, Any]:
    return {"samples": torch.zeros(batch_size, SD3_LATENT_CHANNELS, HEIGHT, WIDTH)}


def _get_batch_key(conditioning: Conditioning) -> tuple[tuple[torch.Size, float | None], ...]:
    return tuple((embedding.shape, options.get("end_percent")) for embedding, options in conditioning)


def _concatenate_conditionings(conditionings: list[Conditioning]) -> Conditioning:
    """Concatenate corresponding entries along the batch dimension. The options come from the first conditioning."""
    batched_conditioning = []
    for entries in zip(*conditionings, strict=True):
        embeddings = torch.cat([embedding for embedding, _ in entries])
        _, options = entries[0]
        batched_conditioning.append([embeddings, options])
    return batched_conditioning


class DemoModel:
    """The MODEL, CLIP and VAE that demo/plain.api.json loads. `overrides` always replace inputs of its KSampler."""

    def __init__(self) -> None:
        model.install_weights()
        comfy.utils.set_progress_bar_enabled(False)
        inputs_by_type = {node["class_type"]: node["inputs"] for node in graphs.build_baseline_graph().values()}
        (self.model,) = nodes.UNETLoader().load_unet(**inputs_by_type["UNETLoader"])
        (clip,) = nodes.CLIPLoader().load_clip(**inputs_by_type["CLIPLoader"])
        (self.clip,) = T5TokenizerOptions.execute(**inputs_by_type["T5TokenizerOptions"] | {"clip": clip}).result
        (self.vae,) = nodes.VAELoader().load_vae(**inputs_by_type["VAELoader"])
        self._default_sampler_inputs = inputs_by_type["KSampler"]
        self._empty_conditioning = self.encode("")

    def encode(self, text: str) -> Conditioning:
        return nodes.CLIPTextEncode().encode(self.clip, text)[0]

    def build_sampler_inputs(self, prompt: str, image_count: int = 1, **overrides: Any) -> dict[str, Any]:
        """Return the keyword arguments of `KSampler.sample`."""
        linked_inputs = {
            "model": self.model,
            "positive": self.encode(prompt),
            "negative": self._empty_conditioning,
            "latent_image": _build_empty_latent(image_count),
        }
        return self._default_sampler_inputs | linked_inputs | overrides

    def decode(self, latent: dict[str, Any]) -> Tensor:
        return nodes.VAEDecode().decode(self.vae, latent)[0][..., :3]

    def sample(self, prompt: str, image_count: int = 1, **overrides: Any) -> Tensor:
        """Return images of shape (image_count, HEIGHT, WIDTH, 3)."""
        (latent,) = nodes.KSampler().sample(**self.build_sampler_inputs(prompt, image_count, **overrides))
        return self.decode(latent)

    def sample_scenes(self, conditionings: list[Conditioning], **overrides: Any) -> list[Scene]:
        return recognize_scenes(self.sample_images(conditionings, **overrides))

    def sample_images(
        self, conditionings: list[Conditioning], batch_size: int = DEFAULT_BATCH_SIZE, **overrides: Any
    ) -> Tensor:
        """Return one image per conditioning, whose index in the list is the `batch_index` of its noise.

        Conditionings with equal shapes and schedules are sampled in batches of up to `batch_size`.
        """
        batch_keys = [_get_batch_key(conditioning) for conditioning in conditionings]
        images_by_index: dict[int, Tensor] = {}
        for batch_indices in batch_indices_by_key(batch_keys, batch_size):
            positive = _concatenate_conditionings([conditionings[index] for index in batch_indices])
            latent = _build_empty_latent(len(batch_indices)) | {"batch_index": batch_indices}
            images = self.sample("", positive=positive, latent_image=latent, **overrides)
            images_by_index.update(zip(batch_indices, images, strict=True))
        return torch.stack([images_by_index[index] for index in range(len(conditionings))])


def recognize_scenes(images: Tensor) -> list[Scene]:
    return [recognize_scene(image) for image in images.float().cpu().numpy()]
