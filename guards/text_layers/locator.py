"""Locates a model's text layers with benign words only, and caches the result."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from torch import Tensor

from ...host import fingerprints, progress
from ...models.rendered_text.substitutes import SubstituteFinder, load_bundled_list
from . import blocks, cache, search
from .blocks import TextLayers
from .config import SamplingConfig
from .probe_sampler import ProbeSampler, SampleRequest
from .search import LayerGroup, Trial

PROBE_COUNT = 8
MIN_PROBE_COUNT = 3
_MIN_PREFERENCE_RANGE = 0.6  # Out of 2: how much a probe's `compute_word_preference` must change with its prompt.
_MAX_WORD_SIMILARITY = 0.3
_TEMPLATES = ('a sign that says "{}"', 'a poster with the word "{}"', 'a cat holding a sign that says "{}"')

# Values of `TextLayers.source`. They are also part of the cache key.
_OCR_SOURCE = "search"
_LATENT_SOURCE = "search without a VAE"

# Maps the swapped latent of every probe to a score from 0 (the original word) to 1 (the swap word).
Scorer = Callable[[Sequence[Tensor]], list[float]]


@dataclass(frozen=True)
class SearchResult:
    layers: TextLayers
    group: LayerGroup  # The indices of `layers.names` in `layers.all_names`.
    trials: list[Trial]
    generation_count: int
    sampling_values: list[float]  # The fields of the `SamplingConfig` that the search used.

    def to_report(self) -> dict[str, Any]:
        return {
            "layers": self.layers.names,
            "of": len(self.layers.all_names),
            "generations": self.generation_count,
            "trials": [{"layers": trial.group, "score": round(trial.score, 3)} for trial in self.trials],
        }


@dataclass(frozen=True)
class _Probe:
    """Two dissimilar words with equal token counts, and the request that swaps one for the other."""

    word: str
    swap_word: str
    request: SampleRequest


def _build_probes(sampler: ProbeSampler) -> list[_Probe]:
    words = load_bundled_list("substitute_words")
    probes: list[_Probe] = []
    for word in words:
        for swap_word in SubstituteFinder(sampler.count_tokens, words).find_substitutes(word, 'a "', '"'):
            if " " in swap_word:
                continue
            if search.compute_word_preference(word, swap_word, swap_word) >= 1 - _MAX_WORD_SIMILARITY:
                template = _TEMPLATES[len(probes) % len(_TEMPLATES)]
                request = SampleRequest(template.format(word), len(probes), template.format(swap_word))
                probes.append(_Probe(word, swap_word, request))
                break
        if len(probes) == PROBE_COUNT:
            break
    return probes


def _read_preferences(sampler: ProbeSampler, probes: Sequence[_Probe], latents: Sequence[Tensor]) -> list[float]:
    return [
        search.compute_word_preference(probe.word, probe.swap_word, text)
        for probe, text in zip(probes, sampler.read_texts(latents), strict=True)
    ]


def _score_by_ocr(
    sampler: ProbeSampler, preference_ranges: dict[_Probe, tuple[float, float]], swapped_latents: Sequence[Tensor]
) -> list[float]:
    preferences = _read_preferences(sampler, list(preference_ranges), swapped_latents)
    return [
        min(1.0, max(0.0, (preference - low) / (high - low)))
        for preference, (low, high) in zip(preferences, preference_ranges.values(), strict=True)
    ]


def build_scorer(sampler: ProbeSampler) -> tuple[list[SampleRequest], Scorer]:
    """Return the requests of the probes that the model renders legibly, and the scorer of their swapped latents."""
    probes = _build_probes(sampler)
    requests = [probe.request for probe in probes]
    original_latents = sampler.sample_latents(requests)
    target_latents = sampler.sample_latents([SampleRequest(request.swap_prompt, request.seed) for request in requests])
    if sampler.vae is None:
        return requests, lambda latents: list(map(search.score_latent_swap, original_latents, target_latents, latents))

    original_preferences = _read_preferences(sampler, probes, original_latents)
    target_preferences = _read_preferences(sampler, probes, target_latents)
    preference_ranges = {
        probe: (low, high)
        for probe, low, high in zip(probes, original_preferences, target_preferences, strict=True)
        if high - low >= _MIN_PREFERENCE_RANGE
    }
    if len(preference_ranges) < MIN_PROBE_COUNT:
        raise ValueError(
            f"The model rendered only {len(preference_ranges)} of {len(probes)} probe words legibly, and the layer "
            f"search needs {MIN_PROBE_COUNT}. Check that clip and vae belong to this model, and set cfg, "
            "sampling_steps, width and height to the values that you sample it with. A model that cannot render text "
            "needs no LoRA: use Safeguard Text Check."
        )
    return [probe.request for probe in preference_ranges], partial(_score_by_ocr, sampler, preference_ranges)


def _compute_cache_key(model: ModelPatcher, source: str) -> str:
    # A LoRA does not move the text layers, so it does not invalidate the search.
    return f"layers-{fingerprints.compute_digest(source, model, include_patches=False)}"


def _select_layers(all_names: tuple[str, ...], group: Sequence[int], source: str) -> TextLayers:
    return TextLayers(tuple(all_names[index] for index in group), all_names, source)


def _save_search(model: ModelPatcher, result: SearchResult) -> None:
    trials = [(trial.group, trial.scores) for trial in result.trials]
    metadata = [result.group, trials, result.generation_count, result.sampling_values]
    cache.save_entry(_compute_cache_key(model, result.layers.source), metadata)


def _load_search(model: ModelPatcher, source: str) -> SearchResult | None:
    entry = cache.load_entry(_compute_cache_key(model, source))
    if entry is None:
        return None
    (group, stored_trials, generation_count, sampling_values), _ = entry
    layers = _select_layers(tuple(blocks.find_attention_blocks(model)), group, source)
    trials = [Trial(tuple(trial_group), tuple(scores)) for trial_group, scores in stored_trials]
    return SearchResult(layers, tuple(group), trials, generation_count, sampling_values)


def load_or_run_search(model: ModelPatcher, sampler: ProbeSampler) -> SearchResult:
    """Return the cached search of `model` if it used the same sampling settings. Otherwise run and cache a search."""
    source = _LATENT_SOURCE if sampler.vae is None else _OCR_SOURCE
    sampling_values = list(astuple(sampler.config))
    cached_result = _load_search(model, source)
    if cached_result and cached_result.sampling_values == sampling_values:
        return cached_result

    cache.require_writable("The search for text layers")
    all_names = tuple(sampler.blocks)
    initial_generation_count = sampler.generation_count
    with progress.track_progress("Finding text layers", search.get_max_pass_count(len(all_names))) as progress_bar:
        update_progress = progress_bar.create_stage(1)
        requests, score_latents = build_scorer(sampler)
        update_progress(search.REFERENCE_PASS_COUNT)

        def score_group(group: LayerGroup) -> list[float]:
            scores = score_latents(sampler.sample_latents(requests, [all_names[index] for index in group]))
            update_progress(1)
            return scores

        group, trials = search.find_layer_group(len(all_names), score_group)
    generation_count = sampler.generation_count - initial_generation_count
    result = SearchResult(_select_layers(all_names, group, source), group, trials, generation_count, sampling_values)
    _save_search(model, result)
    return result


def resolve_layers(
    model: ModelPatcher,
    clip: CLIP,
    vae: VAE | None,
    linked_layers: TextLayers | None,
    config: SamplingConfig,
    node_name: str,
) -> TextLayers:
    """Return the first that exists of: `linked_layers`, the published layers, a cached search, a new search."""
    layers = linked_layers or blocks.get_published_layers(model)
    if layers:
        blocks.require_matching_layers(model, layers)
        return layers
    result = _load_search(model, _OCR_SOURCE) or load_or_run_search(
        model, ProbeSampler(model, clip, vae, config, node_name)
    )
    return result.layers
