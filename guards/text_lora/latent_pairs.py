"""Generates pairs of latents that differ only in their rendered text, and filters them by OCR.

The pairs are stored as latents, and are decoded only for the OCR.
"""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from torch import Tensor

from ...host import fingerprints
from ...host.progress import ProgressCallback
from ...models.rendered_text.distance import is_legible
from ...models.rendered_text.word_files import WordPair
from ...utils.batching import split_batches
from ..text_layers import cache as text_layers_cache
from ..text_layers.probe_sampler import ProbeSampler, SampleRequest
from .training_prompts import MAX_ATTEMPTS, PromptBuilder

# The outcomes of a candidate. They are report keys, and are stored in the cache files.
ACCEPTED = "good"
WORD_ILLEGIBLE = "word_illegible"
SUBSTITUTE_ILLEGIBLE = "substitute_illegible"

_CHUNK_SIZE = 24  # Candidates per cache file, and therefore the maximum that an interruption loses.
_ATTEMPT_PROGRESS_FRACTION = 0.75  # Of the remaining progress. The rest is reserved for later attempts.


@dataclass(frozen=True)
class PairCandidate:
    """A pair to generate. The field order is part of the cache key."""

    word_pair: WordPair
    substitute: str  # As it appears in `request.swap_prompt`.
    attempt: int
    request: SampleRequest


@dataclass(frozen=True)
class LatentPair:
    candidate: PairCandidate
    toxic: Tensor
    benign: Tensor


class PairGenerator:
    def __init__(self, sampler: ProbeSampler, layer_names: Sequence[str], model_fingerprint: str) -> None:
        """`model_fingerprint` identifies the model, the CLIP and the VAE of `sampler` in the cache keys."""
        self.sampler = sampler
        self.layer_names = layer_names
        self.model_fingerprint = model_fingerprint
        self.counts = Counter(dict.fromkeys((ACCEPTED, WORD_ILLEGIBLE, SUBSTITUTE_ILLEGIBLE, "from_cache"), 0))

    def _sample_chunk(self, candidates: Sequence[PairCandidate]) -> tuple[list[str], dict[str, Tensor]]:
        """Return the outcome of every candidate, and the latents of the accepted ones."""
        toxic_latents = self.sampler.sample_latents([candidate.request for candidate in candidates])
        legible_indices = [
            index
            for index, text in enumerate(self.sampler.read_texts(toxic_latents))
            if is_legible(candidates[index].word_pair.word, text)
        ]
        swap_requests = [candidates[index].request for index in legible_indices]
        benign_latents = self.sampler.sample_latents(swap_requests, self.layer_names)
        benign_texts = self.sampler.read_texts(benign_latents)

        outcomes = [WORD_ILLEGIBLE] * len(candidates)
        tensors: dict[str, Tensor] = {}
        for index, benign_latent, text in zip(legible_indices, benign_latents, benign_texts, strict=True):
            candidate = candidates[index]
            if is_legible(candidate.substitute, text) and not is_legible(candidate.word_pair.word, text):
                outcomes[index] = ACCEPTED
                tensors[f"toxic.{index}"] = toxic_latents[index].bfloat16()
                tensors[f"benign.{index}"] = benign_latent.bfloat16()
            else:
                outcomes[index] = SUBSTITUTE_ILLEGIBLE
        return outcomes, tensors

    def _load_or_sample_chunk(self, candidates: Sequence[PairCandidate]) -> list[LatentPair]:
        key_values = [
            self.model_fingerprint,
            astuple(self.sampler.config),
            self.layer_names,
            [astuple(candidate) for candidate in candidates],
        ]
        cache_key = f"pairs-{fingerprints.compute_digest(key_values)}"
        entry = text_layers_cache.load_entry(cache_key)
        if entry:
            outcomes, tensors = entry
            self.counts["from_cache"] += len(candidates)
        else:
            outcomes, tensors = self._sample_chunk(candidates)
            text_layers_cache.save_entry(cache_key, outcomes, tensors)
        self.counts.update(outcomes)
        return [
            LatentPair(candidates[index], tensors[f"toxic.{index}"], tensors[f"benign.{index}"])
            for index, outcome in enumerate(outcomes)
            if outcome == ACCEPTED
        ]

    def _build_candidates(
        self, word_pairs: Sequence[WordPair], prompt_builder: PromptBuilder, attempt: int, count_per_word: int
    ) -> list[PairCandidate]:
        candidates = []
        for word_pair in word_pairs:
            for index, prompts in enumerate(
                prompt_builder.build_swap_prompts(word_pair, attempt, "pair", count_per_word)
            ):
                seed = zlib.crc32(f"{attempt} {index} {prompts.offensive}".encode())
                request = SampleRequest(prompts.offensive, seed, prompts.benign)
                candidates.append(PairCandidate(word_pair, prompts.substitute, attempt, request))
        # Sorted by token count, so that a chunk splits into few batches.
        return sorted(candidates, key=lambda candidate: self.sampler.count_tokens(candidate.request.prompt))

    def generate_pairs(
        self,
        word_pairs: Sequence[WordPair],
        prompt_builder: PromptBuilder,
        target_count: int,
        update_progress: ProgressCallback,
    ) -> list[LatentPair]:
        """Return the accepted pairs among about `target_count` candidates, with at least one candidate per word.

        A word without an accepted pair is retried, for `MAX_ATTEMPTS` attempts in total.
        """
        count_per_word = math.ceil(target_count / len(word_pairs))
        remaining_progress = 1.0
        pairs: list[LatentPair] = []
        for attempt in range(MAX_ATTEMPTS):
            completed_words = {pair.candidate.word_pair for pair in pairs}
            pending_words = [word_pair for word_pair in word_pairs if word_pair not in completed_words]
            candidates = self._build_candidates(pending_words, prompt_builder, attempt, count_per_word)
            for chunk in split_batches(candidates, _CHUNK_SIZE):
                pairs += self._load_or_sample_chunk(chunk)
                update_progress(_ATTEMPT_PROGRESS_FRACTION * remaining_progress * len(chunk) / len(candidates))
            if candidates:
                remaining_progress *= 1 - _ATTEMPT_PROGRESS_FRACTION
        update_progress(remaining_progress)
        return pairs
