"""Samples images that are never displayed, and reads their rendered text by OCR."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import comfy.samplers
import torch
from comfy.model_patcher import ModelPatcher
from comfy.samplers import CFGGuider
from comfy.sd import CLIP, VAE
from torch import Tensor

from ...host import clips, text_tools
from ...host import sampling as host_sampling
from ...host.batch_encoding import BatchEncoder
from ...host.conditioning import EncodedPrompt, get_layout, stack_prompts
from ...models.ocr import layout
from ...models.text_check import pipeline as text_check_pipeline
from ...utils.batching import batch_indices_by_key
from . import blocks, kv_swap
from .blocks import AttentionBlocks
from .config import SamplingConfig

_MAX_BATCH_SIZE = 32


@dataclass(frozen=True)
class SampleRequest:
    """One image to sample. The field order is part of the cache key of latent pairs."""

    prompt: str
    seed: int
    swap_prompt: str = ""  # The prompt that the swapped layers read.


class ProbeSampler:
    """Samples with the model and the CLIP stripped of other guards, and caches the encoded prompts."""

    def __init__(
        self, model: ModelPatcher, clip: CLIP, vae: VAE | None, config: SamplingConfig, node_name: str
    ) -> None:
        clips.require_clip(clip, node_name)
        self.blocks, self.text_rendering = blocks.require_attention_blocks(model, node_name)
        self.config = config.resolve_defaults(model, node_name)
        self.vae = vae
        self.clip = clips.get_unsteered_clip(clip)
        self.model = host_sampling.clone_without_wrappers(model)
        self.latent_shape = host_sampling.get_latent_shape_for_image(model, self.config.width, self.config.height)
        model_sampling = model.get_model_object("model_sampling")
        self.sigmas = comfy.samplers.calculate_sigmas(model_sampling, "simple", self.config.sampling_steps)
        self.encoded_prompts: dict[str, EncodedPrompt] = {}
        self.node_name = node_name
        self.generation_count = 0
        self.count_tokens = cache(partial(clips.count_tokens, self.clip))

    def require_vae(self) -> None:
        host_sampling.require_vae(self.vae, self.latent_shape, self.node_name)

    def encode_prompts(self, prompts: Sequence[str]) -> None:
        """Add `prompts` and the empty prompt to `encoded_prompts`."""
        if not self.encoded_prompts:
            clips.check_clip(self.model, self.clip)
        new_prompts = [prompt for prompt in dict.fromkeys(["", *prompts]) if prompt not in self.encoded_prompts]
        if not new_prompts:
            return
        encoder = BatchEncoder(self.clip)
        tokenized_prompts = [encoder.tokenize(prompt) for prompt in new_prompts]
        encoder_outputs = encoder.encode_prompts(tokenized_prompts)
        for prompt, tokens, outputs in zip(new_prompts, tokenized_prompts, encoder_outputs, strict=True):
            embeddings, extras = encoder.build_conditioning(tokens, outputs)
            # In bfloat16, because training holds thousands of prompts in memory.
            self.encoded_prompts[prompt] = embeddings.bfloat16(), extras

    def _split_into_batches(self, requests: Sequence[SampleRequest]) -> list[list[int]]:
        """Return batches of indices into `requests`. The prompts of one batch have the same layout."""
        layouts = [get_layout(self.encoded_prompts[request.prompt]) for request in requests]
        batch_size = host_sampling.estimate_batch_size(self.model, self.latent_shape, _MAX_BATCH_SIZE)
        return batch_indices_by_key(layouts, batch_size)

    def _sample_batch(
        self, model: ModelPatcher, requests: Sequence[SampleRequest], swapped_blocks: AttentionBlocks
    ) -> Tensor:
        positive = stack_prompts([self.encoded_prompts[request.prompt] for request in requests])
        if swapped_blocks:
            swap_embeddings = torch.cat([self.encoded_prompts[request.swap_prompt][0] for request in requests])
            delta = swap_embeddings.float() - positive[0][0]

            def find_deltas(guider: CFGGuider) -> kv_swap.EmbeddingDeltas:
                return {guider.conds["positive"][0]["uuid"]: delta}

            model = kv_swap.patch_model(model, swapped_blocks, self.text_rendering.is_joint, find_deltas)
        seeds = [request.seed for request in requests]
        negative = stack_prompts([self.encoded_prompts[""]])
        return host_sampling.sample_latents(
            model, self.latent_shape, seeds, self.sigmas, self.config.cfg, positive, negative
        )

    def sample_latents(
        self, requests: Sequence[SampleRequest], swapped_layers: Sequence[str] = (), model: ModelPatcher | None = None
    ) -> list[Tensor]:
        """Return one latent per request. The blocks named in `swapped_layers` read the request's `swap_prompt`."""
        prompts = [request.prompt for request in requests]
        if swapped_layers:
            prompts += [request.swap_prompt for request in requests]
        self.encode_prompts(prompts)
        swapped_blocks = {name: self.blocks[name] for name in swapped_layers}
        latents_by_index: dict[int, Tensor] = {}
        for indices in self._split_into_batches(requests):
            latents = self._sample_batch(model or self.model, [requests[index] for index in indices], swapped_blocks)
            host_sampling.require_finite(latents)
            latents_by_index.update(zip(indices, latents.float().cpu(), strict=True))
        self.generation_count += len(requests)
        return [latents_by_index[index] for index in range(len(requests))]

    def read_texts(self, latents: Sequence[Tensor]) -> list[str]:
        """Return the rendered text of each latent."""
        # All latents are decoded first, because the VAE and the OCR model may not fit on the device together.
        return read_rendered_text([host_sampling.decode_latent(self.vae, latent) for latent in latents])


def read_rendered_text(images: Iterable[Tensor]) -> list[str]:
    """Return all text that the OCR recognizes in each image of shape (height, width, channels)."""
    reader = text_tools.create_reader()
    texts = []
    for image in images:
        lines = reader.read_lines(host_sampling.to_uint8_image(image))
        texts.append(text_check_pipeline.join_text_blocks(layout.group_text_blocks(lines)))
    return texts
