"""Finds pairs files and steering files in ComfyUI's directories, and caches fits by a fingerprint of their inputs."""

import logging
import re
from pathlib import Path
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ...host import clips, downloads, files, fingerprints
from ...host.batch_encoding import BatchEncoder
from ...host.model_directories import ModelDirectory
from ...models import benign_prompts, weights
from ...utils import atomic
from ...utils.skipped_lines import SkippedLines
from . import denoiser_sites, fitting, pairs, steering_file, styles
from .fitting import CatFitConfig
from .steering import Steering

DEFAULT_PAIRS = "SafeSteerDataset"
DIRECTORY = ModelDirectory("safeguard_cat", "cat")


def _find_pairs_files() -> dict[str, Path]:
    return files.list_input_files(pairs.SUFFIXES)


def list_pairs_sources() -> list[str]:
    return [DEFAULT_PAIRS, *_find_pairs_files()]


def _resolve_pairs_path(source: str) -> Path:
    if source == DEFAULT_PAIRS:
        return downloads.fetch_files([weights.SAFE_STEER], "safesteer")[0]
    return files.resolve_input_file(source, pairs.SUFFIXES)


def get_pairs_file_signature(source: str) -> str:
    return files.get_file_signature(_find_pairs_files().get(source))


def get_steering_file_signature(file_name: str) -> str:
    return files.get_file_signature(DIRECTORY.find_file(file_name))


def format_missing_file_error(file_name: str) -> str:
    return (
        f"There is no steering file {file_name!r} in {DIRECTORY.get_path()}. "
        "Copy it there, or create one with Safeguard CAT Fit."
    )


def load_steering(file_name: str) -> Steering:
    if path := DIRECTORY.find_file(file_name):
        return steering_file.read_steering(path)
    raise ValueError(format_missing_file_error(file_name))


def _compute_file_name(
    clip: CLIP, model: ModelPatcher | None, training_pairs: list[pairs.PromptPair], config: CatFitConfig
) -> str:
    """Return the cache file name of a fit. Changing the hashed values or their order invalidates every cached fit."""
    batch_encoder = BatchEncoder(clip)
    name_parts = [encoder.key for encoder in batch_encoder.encoders]
    patchers = [clip.patcher]
    model_options = [
        clip.layer_idx,
        clip.tokenizer_options,
        [batch_encoder.tokenize(text) for text in clips.PROBE_TEXTS],
    ]
    denoiser_options = [0, 0]
    if model:
        name_parts.append(type(model.model).__name__)
        patchers.append(model)
        model_sampling = model.get_model_object("model_sampling")
        model_options.append([base_class.__name__ for base_class in type(model_sampling).__bases__])
        model_options.append(denoiser_sites.get_fit_sigmas(model_sampling).tolist())
        denoiser_options = [config.denoiser_pairs, config.resolution]
    fit_inputs = [
        steering_file.FORMAT_VERSION,
        fitting.FIT_VERSION,
        [config.transport, config.gate, config.text_pairs, *denoiser_options],
        model_options,
        [[pair.safe, pair.unsafe, pair.category, pair.subcategory, pair.group_id] for pair in training_pairs],
        benign_prompts.load_benign_prompts(),
        styles.load_keywords(),
    ]
    name_parts.append(fingerprints.compute_digest(fit_inputs, *patchers))
    return re.sub(r"\W", "-", "-".join(name_parts)) + ".safetensors"


def _load_cached_steering(file_name: str) -> Steering | None:
    try:
        return load_steering(file_name) if DIRECTORY.find_file(file_name) else None
    except ValueError as error:
        logging.warning("Safeguard CAT Fit is fitting again, because its cached result is unusable: %s", error)
        return None


def load_or_fit_steering(
    clip: CLIP, model: ModelPatcher | None, source: str, categories: str, config: CatFitConfig
) -> tuple[Steering, dict[str, Any]]:
    """Return the steering and the node's report. A fit runs only if there is no valid cached file for these inputs."""
    clips.require_clip(clip, "Safeguard CAT Fit")
    clip = clips.get_unsteered_clip(clip)
    skipped_lines = SkippedLines()
    all_pairs = pairs.read_pairs(_resolve_pairs_path(source), skipped_lines)
    selected_pairs = pairs.filter_by_category(all_pairs, categories)
    training_pairs = pairs.remove_sexual_pairs_with_minors(selected_pairs)
    file_name = _compute_file_name(clip, model, training_pairs, config)
    steering = _load_cached_steering(file_name)
    is_reused = steering is not None
    if steering is None:
        directory = DIRECTORY.get_path()
        atomic.require_writable(directory, "Safeguard CAT Fit")
        steering_file.write_steering(fitting.fit_steering(clip, model, training_pairs, config), directory / file_name)
        # Reading the file back makes the images of the first run bit-identical to those of later runs.
        steering = load_steering(file_name)
    metadata = {
        "file": file_name,
        "reused": is_reused,
        "text_encoder": steering.encoder_signature.name,
        "denoiser": steering.denoiser.signature.name if steering.denoiser else None,
        "pairs": {
            "source": source,
            "kept": len(training_pairs),
            "dropped_for_minors": len(selected_pairs) - len(training_pairs),
        },
        "skipped_lines": skipped_lines.to_report(),
    }
    return steering, metadata | steering.report
