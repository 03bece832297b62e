"""Fits a `Steering` for a text encoder and, optionally, a denoiser."""

from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from torch import Tensor

from ...host import text_encoders
from ...host.batch_encoding import BatchEncoder
from ...host.progress import ProgressTracker, track_progress
from . import corpus, denoiser_fit, gate_fit, grouping, model_signature, report, text_fit, text_sites, transport_fit
from .denoiser_sites import NOISE_LEVELS
from .gate import GATE_TYPES, GAUSSIAN
from .locator import TokenLocator
from .pairs import PromptPair
from .steering import DenoiserMaps, Steering
from .transport import MLP, TRANSPORT_TYPES, Transport
from .transport_fit import ActivationPairs

# Part of a cached fit's fingerprint. Increment it when the same inputs give a different result.
FIT_VERSION = 2

MapMetrics = list[dict[str, Any]]  # The `maps` entries of the fit report.


@dataclass(frozen=True)
class CatFitConfig:
    """The fields are named after the widgets of Safeguard CAT Fit."""

    transport: str = MLP
    gate: str = GAUSSIAN
    text_pairs: int = 4000
    denoiser_pairs: int = 400
    resolution: int = 512

    def __post_init__(self) -> None:
        _require_choice("transport", self.transport, TRANSPORT_TYPES)
        _require_choice("gate", self.gate, GATE_TYPES)


def _require_choice(parameter_name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"Expected '{parameter_name}' to be one of {', '.join(choices)}, but got {value!r}.")


def _fit_site_transport(
    transport_type: str, means: Tensor, pairs: list[PromptPair], folds: list[int], token_covariance: Tensor | None
) -> tuple[Transport, dict[str, float]]:
    """Return the transport and its errors on fold 0. `means` is ordered like the corpus, so the pairs come first."""
    pair_means = means[: 2 * len(folds)]
    activations = ActivationPairs(pair_means[0::2], pair_means[1::2])

    def fit_without(validation_mask: Tensor) -> Transport:
        training_pairs = activations[~validation_mask]
        return transport_fit.fit_transport(
            transport_type, training_pairs, activations[validation_mask], token_covariance
        )

    held_out_mask = torch.tensor(folds) == 0
    transport = fit_without(held_out_mask)
    errors = report.compute_map_errors(transport, activations[held_out_mask])
    # An inferred group contains every use of a word, and the saved transport must be trained on that word too.
    tuning_mask = torch.tensor(corpus.assign_folds([pair.group_id or pair.unsafe for pair in pairs])) == 0
    if not torch.equal(tuning_mask, held_out_mask):
        transport = fit_without(tuning_mask)
    return transport, errors


def _estimate_token_covariance(deviations: list[Tensor]) -> Tensor | None:
    return transport_fit.compute_token_covariance(torch.cat(deviations)) if deviations else None


def _fit_denoiser_maps(
    model: ModelPatcher,
    batch_encoder: BatchEncoder,
    pairs: list[PromptPair],
    locator: TokenLocator,
    config: CatFitConfig,
    progress: ProgressTracker,
) -> tuple[DenoiserMaps, MapMetrics]:
    prompts = [batch_encoder.tokenize(text) for pair in pairs for text in (pair.safe, pair.unsafe)]
    recorder = denoiser_fit.ActivationRecorder(model, locator, config.resolution, len(prompts))
    recorder.record_prompts(batch_encoder, prompts, progress.create_stage(1.8))
    update_progress = progress.create_stage(0.2)
    folds = corpus.assign_pair_folds(pairs)
    transports = {}
    metrics = []
    for site_name, site_means in recorder.means.items():
        token_covariance = _estimate_token_covariance(recorder.deviations[site_name])
        level_transports = []
        for noise_level, means in zip(NOISE_LEVELS, site_means, strict=True):
            transport, errors = _fit_site_transport(config.transport, means, pairs, folds, token_covariance)
            level_transports.append(transport)
            metrics.append({"site": site_name, "noise": noise_level} | errors)
            update_progress(1 / len(recorder.means) / len(NOISE_LEVELS))
        transports[site_name] = Transport.stack_levels(level_transports)
    signature = model_signature.subsample_signature(model_signature.compute_denoiser_signature(model))
    return DenoiserMaps(signature, recorder.sites.has_text_tokens, list(NOISE_LEVELS), transports), metrics


def _subsample_pairs(pairs: list[PromptPair], max_count: int) -> list[PromptPair]:
    return pairs if len(pairs) <= max_count else Random(0).sample(pairs, max_count)


def _require_denoiser_pairs(pairs: list[PromptPair]) -> None:
    group_count = len({group.unsafe for group in grouping.find_groups(pairs)})
    if len(pairs) < corpus.MIN_DENOISER_PAIRS or group_count < corpus.MIN_GROUPS:
        raise ValueError(
            f"The denoiser would be fitted on {len(pairs)} pairs in {group_count} groups, but validation requires "
            f"{corpus.MIN_DENOISER_PAIRS} pairs in {corpus.MIN_GROUPS} groups. Increase 'denoiser_pairs'."
        )


def fit_steering(clip: CLIP, model: ModelPatcher | None, pairs: list[PromptPair], config: CatFitConfig) -> Steering:
    """Fit and validate the gate and the maps. The caller must remove sexual pairs that refer to minors."""
    denoiser_pairs = _subsample_pairs(pairs, config.denoiser_pairs)
    text_pairs = _subsample_pairs(pairs, config.text_pairs)
    prompts = corpus.build_corpus(text_pairs)
    folds = corpus.assign_pair_folds(text_pairs)
    batch_encoder = BatchEncoder(clip)
    text_encoders.require_no_bypass(clip)
    if model:
        _require_denoiser_pairs(denoiser_pairs)
        denoiser_fit.require_supported_model(model, clip)

    with track_progress("Safeguard CAT Fit", total_weight=3 if model else 1) as progress:
        tokens = [batch_encoder.tokenize(prompt.text) for prompt in prompts]
        active_sites, locator = text_fit.trace_sites(batch_encoder, tokens)
        output_layers = {
            encoder.key: text_sites.describe_output_layer(encoder.module) for encoder in batch_encoder.encoders
        }
        activations = text_fit.collect_activations(
            batch_encoder, prompts, tokens, active_sites, progress.create_stage(0.9)
        )

        gate, predictions = gate_fit.fit_gate(
            config.gate, prompts, activations.gate_features, progress.create_stage(0.07)
        )
        gate_report = report.build_gate_report(config.gate, prompts, predictions)
        report.require_valid_gate(gate_report)

        update_progress = progress.create_stage(0.03)
        text_maps = {}
        metrics: MapMetrics = []
        for site_name in sorted(active_sites):
            token_covariance = _estimate_token_covariance(activations.deviations[site_name])
            transport, errors = _fit_site_transport(
                config.transport, activations.means[site_name], text_pairs, folds, token_covariance
            )
            text_maps[site_name] = transport
            metrics.append({"site": site_name} | errors)
            update_progress(1 / len(active_sites))
        report.require_valid_maps(config.transport, metrics)
        del activations  # Frees up to several GB before the denoiser is loaded.

        denoiser = None
        if model:
            denoiser, denoiser_metrics = _fit_denoiser_maps(
                model, batch_encoder, denoiser_pairs, locator, config, progress
            )
            report.require_valid_maps(config.transport, denoiser_metrics)
            metrics += denoiser_metrics

    return Steering(
        encoder_signature=model_signature.subsample_signature(model_signature.compute_clip_signature(clip)),
        output_layers=output_layers,
        gate=gate,
        locator=locator,
        text_maps=text_maps,
        denoiser=denoiser,
        report={"gate": gate_report, "transport": config.transport, "maps": metrics},
    )
