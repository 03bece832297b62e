"""The steering file: safetensors whose metadata holds a version, a checksum, and a JSON tree of the tensors.

The keys in this module and their order are the file format. They do not depend on the names of Python fields.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...utils import tensor_files
from .gate import Gate, SiteDetector
from .locator import TokenLocator
from .steering import DenoiserMaps, ModelSignature, Steering
from .transport import Transport

FORMAT_NAME = "safeguard-cat"
FORMAT_VERSION = 1
_TENSOR_REFERENCE_KEY = "$tensor"
_CORRUPTION_HINT = "Copy the file again, or create a new one with Safeguard CAT Fit."

Tree = dict[str, Any]  # JSON values and tensors.


def _serialize_signature(signature: ModelSignature) -> Tree:
    return {"name": signature.name, "layout": signature.architecture, "samples": signature.weight_samples}


def _deserialize_signature(tree: Tree) -> ModelSignature:
    return ModelSignature(name=tree["name"], architecture=tree["layout"], weight_samples=tree["samples"])


def serialize_gate(gate: Gate) -> Tree:
    detectors = [
        {
            "site": detector.site,
            "view": detector.pooling,
            "categories": detector.categories,
            "weights": detector.weights,
        }
        for detector in gate.detectors
    ]
    return {"kind": gate.gate_type, "detectors": detectors, "threshold": gate.threshold}


def _deserialize_gate(tree: Tree) -> Gate:
    detectors = [
        SiteDetector(
            site=entry["site"], pooling=entry["view"], categories=entry["categories"], weights=entry["weights"]
        )
        for entry in tree["detectors"]
    ]
    return Gate(gate_type=tree["kind"], detectors=detectors, threshold=tree["threshold"])


def serialize_transports(transports: dict[str, Transport]) -> Tree:
    return {site: {"weights": transport.weights} for site, transport in transports.items()}


def _deserialize_transports(tree: Tree) -> dict[str, Transport]:
    return {site: Transport(entry["weights"]) for site, entry in tree.items()}


def _serialize_denoiser(maps: DenoiserMaps) -> Tree:
    return {
        "identity": _serialize_signature(maps.signature),
        "on_text": maps.has_text_tokens,
        "levels": maps.noise_levels,
        "maps": serialize_transports(maps.transports),
    }


def _deserialize_denoiser(tree: Tree) -> DenoiserMaps:
    return DenoiserMaps(
        signature=_deserialize_signature(tree["identity"]),
        has_text_tokens=tree["on_text"],
        noise_levels=tree["levels"],
        transports=_deserialize_transports(tree["maps"]),
    )


def _serialize_steering(steering: Steering) -> Tree:
    return {
        "encoder": _serialize_signature(steering.encoder_signature),
        "layers": steering.output_layers,
        "gate": serialize_gate(steering.gate),
        "locator": {"columns": steering.locator.feature_slices, "weights": steering.locator.weights},
        "text": serialize_transports(steering.text_maps),
        "denoiser": _serialize_denoiser(steering.denoiser) if steering.denoiser else None,
        "report": steering.report,
    }


def _deserialize_steering(tree: Tree) -> Steering:
    return Steering(
        encoder_signature=_deserialize_signature(tree["encoder"]),
        output_layers=tree["layers"],
        gate=_deserialize_gate(tree["gate"]),
        locator=TokenLocator(feature_slices=tree["locator"]["columns"], weights=tree["locator"]["weights"]),
        text_maps=_deserialize_transports(tree["text"]),
        denoiser=_deserialize_denoiser(tree["denoiser"]) if tree["denoiser"] else None,
        report=tree["report"],
    )


def _compute_checksum(tree_json: str, tensors: dict[str, Tensor]) -> str:
    return tensor_files.compute_checksum(tree_json, tensors, include_layout=False)


def write_steering(steering: Steering, path: Path) -> None:
    tensors: dict[str, Tensor] = {}

    def store_tensor(tensor: Tensor) -> dict[str, int]:
        index = len(tensors)
        # safetensors rejects tensors that share memory.
        tensors[str(index)] = tensor.clone(memory_format=torch.contiguous_format)
        return {_TENSOR_REFERENCE_KEY: index}

    tree_json = json.dumps(_serialize_steering(steering), default=store_tensor)
    metadata = {
        "format": FORMAT_NAME,
        "version": str(FORMAT_VERSION),
        "text_encoder": steering.encoder_signature.name,
        "denoiser": steering.denoiser.signature.name if steering.denoiser else "",
        "sha256": _compute_checksum(tree_json, tensors),
        "steering": tree_json,
    }
    tensor_files.save_tensors(path, tensors, metadata, with_checksum=False)


def _require_supported_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT_NAME:
        raise ValueError(
            f"{path.name} is not a steering file; it may be a LoRA or a checkpoint. "
            "Select a file that Safeguard CAT Fit saved."
        )
    if metadata.get("version") != str(FORMAT_VERSION):
        raise ValueError(
            f"{path.name} has format version {metadata.get('version')}, but this Safeguard reads version "
            f"{FORMAT_VERSION}. Update Safeguard."
        )


def read_steering(path: Path) -> Steering:
    """Raise a `ValueError` if the file is truncated or corrupt, or has another format or version."""
    try:
        # The format is checked first, so that a checkpoint is rejected without reading its tensors.
        _require_supported_format(path, tensor_files.read_metadata(path))
        tensors, metadata = tensor_files.load_tensors(path)
    except tensor_files.TensorFileError as error:
        raise ValueError(
            f"{path.name} is truncated, or is not a safetensors file ({error}). {_CORRUPTION_HINT}"
        ) from error
    tree_json = metadata.get("steering", "")
    if metadata.get("sha256") != _compute_checksum(tree_json, tensors):
        raise ValueError(f"{path.name} is corrupt: its checksum does not match. {_CORRUPTION_HINT}")

    def resolve_tensor(entry: dict[str, Any]) -> Any:
        index = entry.get(_TENSOR_REFERENCE_KEY)
        return tensors[str(index)] if isinstance(index, int) else entry

    return _deserialize_steering(json.loads(tree_json, object_hook=resolve_tensor))
