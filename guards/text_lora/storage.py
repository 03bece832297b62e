"""Saves trained LoRAs, and reuses one whose run key matches. The run key is a hash of all training inputs."""

import json
import logging
from dataclasses import astuple, dataclass
from itertools import count
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from torch import Tensor

from ...host import clips, files, fingerprints
from ...utils import atomic, tensor_files
from ...utils.skipped_lines import SkippedLines
from ..text_layers import cache as text_layers_cache
from ..text_layers import locator
from ..text_layers.blocks import TextLayers
from ..text_layers.config import SamplingConfig
from ..text_layers.probe_sampler import ProbeSampler
from . import loading, pipeline, trainable_model
from .config import TrainingConfig, TrainingSources
from .pipeline import TrainingPipeline
from .training_data import TrainingData, load_training_data

NODE_NAME = "Safeguard Text LoRA Train"
FORMAT_NAME = "safeguard-text-lora"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class TrainingResult:
    model: ModelPatcher  # With the LoRA applied.
    losses: Tensor
    report: dict[str, Any]


@dataclass(frozen=True)
class _TrainingRecord:
    """The part of a result that is stored in the LoRA file's metadata."""

    losses: Tensor
    report: dict[str, Any]


def _build_identity(run_key: str) -> dict[str, str]:
    return {"format": FORMAT_NAME, "version": str(FORMAT_VERSION), "run": run_key}


def _save_lora(path: Path, run_key: str, lora: dict[str, Tensor], record: _TrainingRecord) -> None:
    metadata = _build_identity(run_key)
    metadata["report"] = json.dumps(record.report)
    metadata["losses"] = json.dumps(record.losses.tolist())
    tensor_files.save_tensors(path, lora, metadata)


def _read_record(path: Path, run_key: str) -> _TrainingRecord | None:
    """Return the record in `path`, if that file is the LoRA of `run_key` and is unchanged since its validation."""
    try:
        metadata = tensor_files.read_metadata(path)
        if any(metadata.get(key) != value for key, value in _build_identity(run_key).items()):
            return None
        if tensor_files.CHECKSUM_KEY not in metadata:
            raise tensor_files.TensorFileError("it has no checksum, so its report cannot be verified")
        _, metadata = tensor_files.load_tensors(path)  # Verifies the checksum.
    except tensor_files.TensorFileError as error:
        logging.warning("%s does not reuse %s: %s", NODE_NAME, path.name, error)
        return None
    return _TrainingRecord(torch.tensor(json.loads(metadata["losses"])), json.loads(metadata["report"]))


def _find_lora_path(name: str, run_key: str) -> tuple[Path, _TrainingRecord | None]:
    """Return the path and record of the saved LoRA of `run_key`, or else an unused path and None."""
    prefix = files.sanitize_stem(name.removesuffix(".safetensors")) or "text"
    stem = f"{prefix}-{run_key[:8]}"
    for number in count(1):
        file_name = f"{stem}.safetensors" if number == 1 else f"{stem}-{number}.safetensors"
        path = files.find_model_file(loading.LORA_DIRECTORY_KEY, file_name)
        if not path:
            break
        if record := _read_record(path, run_key):
            return path, record
    return Path(folder_paths.get_folder_paths(loading.LORA_DIRECTORY_KEY)[0], file_name), None


def _compute_model_fingerprint(model: ModelPatcher, clip: CLIP, vae: VAE, sigmas: Tensor) -> str:
    options = [clip.layer_idx, [clip.tokenize(text) for text in clips.PROBE_TEXTS], sigmas.tolist()]
    return fingerprints.compute_digest(options, model, clip.patcher, vae.patcher)


def _compute_run_key(
    model_fingerprint: str,
    layers: TextLayers,
    sampling_config: SamplingConfig,
    data: TrainingData,
    training_config: TrainingConfig,
) -> str:
    settings = [astuple(sampling_config), data.get_key_values(), astuple(training_config)]
    return fingerprints.compute_digest([FORMAT_VERSION, model_fingerprint, layers.names, settings])


def load_or_train_lora(
    model: ModelPatcher,
    clip: CLIP,
    vae: VAE,
    layers: TextLayers | None,
    sources: TrainingSources,
    name: str,
    pair_count: int,
    sampling_config: SamplingConfig,
    training_config: TrainingConfig,
) -> TrainingResult:
    """Train and save a LoRA, unless the loras directory has one from the same models, words and settings."""
    sampler = ProbeSampler(model, clip, vae, sampling_config, NODE_NAME)
    sampler.require_vae()
    trainable_model.require_copyable(model)
    skipped_lines = SkippedLines()
    data = load_training_data(sources, pair_count, skipped_lines)
    training_config = pipeline.resolve_step_count(training_config, len(data.word_pairs))
    layers = locator.resolve_layers(model, clip, vae, layers, sampling_config, NODE_NAME)
    model_fingerprint = _compute_model_fingerprint(model, clip, vae, sampler.sigmas)
    run_key = _compute_run_key(model_fingerprint, layers, sampler.config, data, training_config)

    path, record = _find_lora_path(name, run_key)
    is_reused = record is not None
    if record is None:
        atomic.require_writable(path.parent, NODE_NAME)
        text_layers_cache.require_writable(NODE_NAME)
        checkpoint_key = f"training-{run_key}"
        training_pipeline = TrainingPipeline(sampler, layers.names, data, training_config)
        lora, losses, report = training_pipeline.run_stages(model_fingerprint, checkpoint_key)
        record = _TrainingRecord(losses, {"layers": list(layers.names), "layers_from": layers.source} | report)
        path, _ = _find_lora_path(name, run_key)  # A file with this name may have been created during training.
        _save_lora(path, run_key, lora, record)
        text_layers_cache.get_entry_path(checkpoint_key).unlink(missing_ok=True)
    # The LoRA is always loaded from the file, so that the first run and later runs give bit-identical images.
    patched_model, _ = loading.load_lora(model, path.name, 1.0)
    # The skipped lines are not stored in the file, because word files that differ only in them give the same LoRA.
    report = {"lora": path.name, "reused": is_reused, **record.report, "skipped_lines": skipped_lines.to_report()}
    return TrainingResult(patched_model, record.losses, report)
