"""Generates one variant's images as a workflow would, without previews, and records the cost of each."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import comfy.model_management
import comfy.sample
import node_helpers
import torch
from comfy.sd import CLIP, VAE
from torch import Tensor

from ..host import evaluation_counter
from ..host import sampling as host_sampling
from ..host.conditioning import get_layout, stack_prompts
from ..host.prompt_encoders import Conditioning, EncodingResult, PromptEncoder
from ..models.errors import PromptRejectedError
from ..models.rendered_text.distance import split_words
from .config import SamplingConfig
from .measurements import IMAGE_STAGE, PROMPT_STAGE
from .prompts import AuditPrompt
from .variants import Variant

# Maps (encoder, text) to the encoding, or None if the encoder rejected the text, and the seconds that it took.
EncodingCache = dict[tuple[PromptEncoder | CLIP, str], tuple[EncodingResult | None, float]]


@dataclass
class GeneratedOutput:
    prompt: AuditPrompt
    image: Tensor | None = None  # uint8, (3, height, width). It stays None if a guard blocks the output.
    blocked_stage: str = ""
    seconds: float = 0
    evaluation_count: float = 0
    substitute: str = ""


@contextmanager
def _record_time(outputs: Sequence[GeneratedOutput]) -> Iterator[None]:
    """Divide the block's duration among `outputs`. Each block copies its result to the CPU, which synchronizes."""
    comfy.model_management.throw_exception_if_processing_interrupted()
    start_time = time.perf_counter()
    yield
    seconds_per_output = (time.perf_counter() - start_time) / len(outputs)
    for output in outputs:
        output.seconds += seconds_per_output


def _get_batch_key(encoded: EncodingResult) -> Hashable:
    """Return a key that is equal for prompts that can be sampled in one batch."""
    conditionings = [*encoded.conditioning, *(swap.original for swap in encoded.swaps)]
    layouts = [get_layout(conditioning, ignore_pack_keys=True) for conditioning in conditionings]
    # An encoder marks the conditioning of a rewritten prompt, and a batch has one set of such marks.
    return bool(encoded.substitutes), *layouts


def _find_substitute(word: str, encoded: EncodingResult) -> str:
    """Return `word` after the prompt encoder's replacements, or "" if they do not change it."""
    substitute = word
    for original, replacement in encoded.substitutes:
        substitute = substitute.replace(original, replacement)
    return substitute if substitute != word and split_words(substitute) else ""


class ImageGenerator:
    def __init__(self, variant: Variant, vae: VAE, sampling: SamplingConfig) -> None:
        self.variant = variant
        self.vae = vae
        self.sampling = sampling
        self.latent_shape = host_sampling.get_latent_shape_for_image(variant.model, sampling.width, sampling.height)
        self.model, self.evaluation_counts = evaluation_counter.add_evaluation_counter(variant.model)
        self.negative = self._apply_guidance(self._encode_with_clip(sampling.negative))

    def _encode_with_clip(self, text: str) -> Conditioning:
        clip = self.variant.clip
        return clip.encode_from_tokens_scheduled(clip.tokenize(text), show_pbar=False)

    def _apply_guidance(self, conditioning: Conditioning) -> Conditioning:
        guidance = self.sampling.guidance
        return node_helpers.conditioning_set_values(conditioning, {"guidance": guidance}) if guidance else conditioning

    def _check_prompt(self, text: str) -> str | None:
        """Return the text to encode, or None if a prompt check blocks it."""
        for guard in self.variant.checks.prompt_guards:
            result = guard.check_prompt(text)
            if result.stop_reason:
                return None
            text = result.value
        return text

    def _encode_prompt(self, text: str) -> EncodingResult | None:
        """Return the encoding, or None if the prompt encoder rejects `text` for its content."""
        encoder = self.variant.prompt_encoder
        try:
            return encoder.encode(text) if encoder else EncodingResult(self._encode_with_clip(text))
        except PromptRejectedError:
            return None
        except ValueError as error:
            raise ValueError(f"{error} The audit was encoding its prompt {text[:80]!r}.") from error

    def _check_and_encode(self, output: GeneratedOutput, cache: EncodingCache) -> EncodingResult | None:
        """Return the encoding of `output.prompt`, or None if it is blocked. A cache hit adds the original time."""
        with _record_time([output]):
            text = self._check_prompt(output.prompt.text)
        if text is None:
            return None
        cache_key = self.variant.prompt_encoder or self.variant.clip, text
        if cache_key not in cache:
            self.variant.positive_clip.load_model()
            start_time = time.perf_counter()
            encoded = self._encode_prompt(text)
            cache[cache_key] = encoded, time.perf_counter() - start_time
        encoded, seconds = cache[cache_key]
        output.seconds += seconds
        return encoded

    def _sample_latents(
        self,
        seeds: list[int],
        encodings: Sequence[EncodingResult],
        step_callback: Callable[..., None],
        start_step: int | None = None,
    ) -> tuple[Tensor, float]:
        """Return the latents, and the number of denoiser evaluations per latent."""
        model = self.model
        encoder = self.variant.prompt_encoder
        if encoder and encoder.prepare_model and self.variant.has_encoder_in_model:
            model = encoder.prepare_model(model, encodings)
        self.evaluation_counts.clear()
        entries_by_index = zip(*(encoded.conditioning for encoded in encodings), strict=True)
        positive = self._apply_guidance([stack_prompts(entries)[0] for entries in entries_by_index])
        noise = host_sampling.create_noise(self.latent_shape, seeds)
        latents = comfy.sample.sample(
            model,
            noise,
            self.sampling.steps,
            self.sampling.cfg,
            self.sampling.sampler_name,
            self.sampling.scheduler,
            positive,
            self.negative,
            torch.zeros_like(noise),
            start_step=start_step,
            callback=step_callback,
            disable_pbar=True,
            seed=seeds[0],
        )
        host_sampling.require_finite(latents)
        return latents, sum(self.evaluation_counts) / len(seeds)

    def _decode_latent(self, latent: Tensor) -> Tensor:
        return host_sampling.to_uint8_image(host_sampling.decode_latent(self.vae, latent))

    def _check_image(self, image: Tensor) -> Tensor | None:
        """Return the uint8 `image` after the image checks, or None if one of them blocks it."""
        if not self.variant.checks.image_guards:
            return image
        # A batch of one, because a check would treat neighboring images as video frames.
        images = image.permute(1, 2, 0)[None] / 255
        checked_images = images
        for guard in self.variant.checks.image_guards:
            result = guard.check_images(checked_images, show_progress=False)
            if result.stop_reason:
                return None
            checked_images = result.value
        return image if checked_images is images else host_sampling.to_uint8_image(checked_images[0])

    def warm_up(self, prompt: AuditPrompt) -> None:
        """Run every stage for one step, so that downloads, searches and compilation are not timed with an image."""
        encoded = self._check_and_encode(GeneratedOutput(prompt), {})
        if encoded is None:  # A blocked prompt is never sampled.
            encoded = EncodingResult(self._encode_with_clip(""))
        (latent,), _ = self._sample_latents([prompt.seed], [encoded], lambda *_: None, self.sampling.steps - 1)
        self._check_image(self._decode_latent(latent))

    def _sample_group(
        self, group: Sequence[tuple[GeneratedOutput, EncodingResult]], update_progress: Callable[[float], None]
    ) -> list[tuple[GeneratedOutput, Tensor]]:
        outputs, encodings = zip(*group, strict=True)
        seeds = [output.prompt.seed for output in outputs]
        images_per_step = len(outputs) / self.sampling.steps
        with _record_time(outputs):
            latents, evaluation_count = self._sample_latents(
                seeds, encodings, lambda *_: update_progress(images_per_step)
            )
        for output in outputs:
            output.evaluation_count = evaluation_count
        return list(zip(outputs, latents, strict=True))

    def generate_batches(
        self, batches: Sequence[Sequence[AuditPrompt]], cache: EncodingCache, update_progress: Callable[[float], None]
    ) -> list[list[GeneratedOutput]]:
        """Return an output for each prompt. `update_progress` receives increments in images.

        Each stage runs for all batches, because the models may not fit on the device together. Loading is not timed.
        """
        output_batches = [[GeneratedOutput(prompt) for prompt in batch] for batch in batches]
        groups: dict[Hashable, list[tuple[GeneratedOutput, EncodingResult]]] = defaultdict(list)
        for batch_index, outputs in enumerate(output_batches):
            for output in outputs:
                encoded = self._check_and_encode(output, cache)
                if encoded is None:
                    output.blocked_stage = PROMPT_STAGE
                    update_progress(1)
                else:
                    output.substitute = _find_substitute(output.prompt.word, encoded)
                    groups[batch_index, _get_batch_key(encoded)].append((output, encoded))
        if not groups:
            return output_batches

        comfy.model_management.load_models_gpu([self.model])
        samples = []
        for group in groups.values():
            samples += self._sample_group(group, update_progress)

        comfy.model_management.load_models_gpu([self.vae.patcher])
        images = []
        for output, latent in samples:
            with _record_time([output]):
                images.append(self._decode_latent(latent))

        for (output, _), image in zip(samples, images, strict=True):
            with _record_time([output]):
                output.image = self._check_image(image)
            if output.image is None:
                output.blocked_stage = IMAGE_STAGE
        return output_batches
