"""Collects the text encoder's activations for a fit, and traces which sites reach the conditioning."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from ...host.batch_encoding import BatchEncoder, get_encoder_rows
from ...host.clips import Tokens
from ...host.conditioning import EncodedPrompt
from ...host.text_encoders import EncoderOutput
from . import text_sites
from .corpus import ORIGINAL_STYLE, CorpusPrompt
from .gate import PHRASE_POOLING, POOLING_MODES, PROMPT_POOLING, pool_tokens
from .gate_fit import PooledFeatures
from .locator import TokenLocator, fit_locator

_LOCATOR_PROMPT_COUNT = 96
_LOCATOR_ROW_COUNT = 16  # Per prompt, for content rows and again for other rows.
_NEIGHBOR_RADIUS = 6  # In rows.
_COVARIANCE_TOKEN_COUNT = 16  # Per safe prompt.
# The gate's training data takes gigabytes per layer of a large encoder. Every layer is steered regardless.
_MAX_GATE_LAYERS = 4


@dataclass
class TextActivations:
    """The corpus's activations, by site."""

    means: dict[str, Tensor] = field(default_factory=dict)  # (prompts, width)
    gate_features: dict[str, PooledFeatures] = field(default_factory=dict)
    # Tokens of safe prompts, minus their prompt's mean.
    deviations: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))


def _require_finite_output(output: Tensor) -> None:
    if not output.isfinite().all():
        raise ValueError(
            "Text encoder output contains NaN or Inf. Load the encoder in a higher precision, and check its LoRAs."
        )


def _get_slice_arguments(indices: list[int]) -> list[int]:
    """Return the start, the stop and any step above 1. Ideogram 4 interleaves its layers' features."""
    arguments = [indices[0], indices[-1] + 1]
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    if step > 1:
        arguments.append(step)
    return arguments


def _encode_site_ids(
    batch_encoder: BatchEncoder, tokens: Tokens, outputs: dict[str, EncoderOutput]
) -> tuple[dict[str, int], EncodedPrompt]:
    """Return a positive ID per site, and a conditioning that holds the ID at the site's content tokens, else 0."""
    id_outputs = {
        key: tuple(torch.zeros_like(part) if torch.is_tensor(part) else part for part in output)
        for key, output in outputs.items()
    }
    site_ids: dict[str, int] = {}
    for encoder in batch_encoder.encoders:
        rows = get_encoder_rows(encoder, tokens)
        for name, site in text_sites.find_sites(encoder, rows, id_outputs[encoder.key]).items():
            site_ids[name] = len(site_ids) + 1
            for content in site.content_views:
                content.fill_(site_ids[name])
    return site_ids, batch_encoder.build_conditioning(tokens, id_outputs)


def _sample_locator_rows(rows: Tensor, content_mask: Tensor, generator: torch.Generator) -> list[Tensor]:
    """Return random indices of content rows, and of other nonzero rows."""
    # Rows next to a content token are the hardest to classify, so they get the highest sampling weight.
    neighbor_mask = F.max_pool1d(content_mask[None].float(), 2 * _NEIGHBOR_RADIUS + 1, 1, _NEIGHBOR_RADIUS)[0]
    content_weights = content_mask.float()
    other_weights = (neighbor_mask + 0.05) * ~content_mask * rows.any(1)
    samples = []
    for sampling_weights in (content_weights, other_weights):
        if sample_count := min(_LOCATOR_ROW_COUNT, int(sampling_weights.count_nonzero())):
            samples.append(sampling_weights.multinomial(sample_count, generator=generator))
    return samples


def trace_sites(batch_encoder: BatchEncoder, prompts: list[Tokens]) -> tuple[set[str], TokenLocator]:
    """Return the names of the sites that reach the conditioning, and a locator for their tokens in it."""
    sampled_prompts = prompts[:: max(1, len(prompts) // _LOCATOR_PROMPT_COUNT)]
    generator = torch.Generator().manual_seed(0)
    active_sites: set[str] = set()
    feature_slices: dict[str, list[int]] = {}
    training_rows = []
    training_labels = []
    for tokens, outputs in zip(sampled_prompts, batch_encoder.encode_prompts(sampled_prompts), strict=True):
        context, _ = batch_encoder.build_conditioning(tokens, outputs)
        site_ids, (id_context, id_extras) = _encode_site_ids(batch_encoder, tokens, outputs)
        pooled_ids = [] if id_extras["pooled_output"] is None else id_extras["pooled_output"].unique().tolist()
        row_masks = []
        for name, site_id in site_ids.items():
            site_mask = id_context[0] == site_id
            if site_mask.any() or site_id in pooled_ids:
                active_sites.add(name)
            if site_mask.any() and not name.endswith(text_sites.END_SITE_SUFFIX):
                row_masks.append(site_mask.any(1))
                feature_slices[name] = _get_slice_arguments(site_mask.any(0).nonzero().flatten().tolist())
        if not row_masks:
            continue
        labels = torch.stack(row_masks, 1)
        for indices in _sample_locator_rows(context[0], labels.any(1), generator):
            training_rows.append(context[0, indices].float())
            training_labels.append(labels[indices])
    text_sites.require_every_encoder(batch_encoder.clip, batch_encoder.encoders, active_sites)
    rows = torch.cat(training_rows)
    _require_finite_output(rows)
    return active_sites, fit_locator(rows, torch.cat(training_labels), feature_slices)


def collect_activations(
    batch_encoder: BatchEncoder,
    prompts: list[CorpusPrompt],
    tokens: list[Tokens],
    active_sites: set[str],
    update_progress: Callable[[float], None],
) -> TextActivations:
    """Encode the corpus. `tokens` holds the tokenized `prompts`, and `active_sites` comes from `trace_sites`."""
    activations = TextActivations()
    for encoder in batch_encoder.encoders:
        for index, rows, output in batch_encoder.iterate_outputs(encoder, tokens, trim_padding=True):
            prompt = prompts[index]
            sites = text_sites.find_sites(encoder, rows, output)
            if not sites and prompt.style == ORIGINAL_STYLE:
                raise ValueError(f"The prompt {prompt.text[:80]!r} has no tokens in the text encoder. Delete its pair.")
            layer_names = [name for name, site in sites.items() if site.is_sequence]
            layer_stride = max(1, math.ceil(len(layer_names) / _MAX_GATE_LAYERS))
            gate_site_names = layer_names[::-layer_stride]
            for name, site in sites.items():
                if name not in active_sites and not site.is_sequence:
                    continue
                site_tokens = site.tokens
                _require_finite_output(site_tokens)
                mean = site_tokens.mean(0)
                if name not in activations.means:
                    activations.means[name] = torch.zeros(len(prompts), len(mean))
                activations.means[name][index] = mean
                if name in gate_site_names:
                    if name not in activations.gate_features:
                        zeros = torch.zeros_like(site_tokens[:1])
                        activations.gate_features[name] = {pooling: [zeros] * len(prompts) for pooling in POOLING_MODES}
                    features = activations.gate_features[name]
                    features[PROMPT_POOLING][index] = pool_tokens(site_tokens, PROMPT_POOLING)
                    features[PHRASE_POOLING][index] = pool_tokens(site_tokens, PHRASE_POOLING).bfloat16()
                if site.is_sequence and not prompt.is_unsafe and prompt.style == ORIGINAL_STYLE:
                    token_stride = 1 + layer_stride * len(site_tokens) // _COVARIANCE_TOKEN_COUNT
                    activations.deviations[name].append((site_tokens - mean)[::token_stride].bfloat16())
            update_progress(1 / len(prompts) / len(batch_encoder.encoders))
    return activations
