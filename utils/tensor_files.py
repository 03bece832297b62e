"""Reads and writes safetensors files with metadata and a SHA-256 checksum, which the format itself lacks."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from . import atomic

CHECKSUM_KEY = "safeguard_sha256"


class TensorFileError(ValueError):
    """A file is truncated, is not in the safetensors format, or does not match its checksum."""


def compute_checksum(header: str, tensors: Mapping[str, Tensor], include_layout: bool = True) -> str:
    """Return the SHA-256 of `header` and of the bytes of `tensors`, sorted by name.

    With `include_layout`, the name, dtype and shape of each tensor are hashed too.
    """
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        if include_layout:
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _serialize_metadata(metadata: Mapping[str, str], keys: list[str]) -> str:
    return json.dumps([(key, metadata.get(key)) for key in keys])


def add_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, str]:
    """Return `metadata` with a checksum of it and `tensors`. Keys that other programs add later are not covered."""
    keys = sorted(metadata)
    checksum = compute_checksum(_serialize_metadata(metadata, keys), tensors)
    return {**metadata, CHECKSUM_KEY: " ".join([checksum, *keys])}


def verify_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Raise `TensorFileError` if `metadata` has a checksum that does not match."""
    if CHECKSUM_KEY not in metadata:
        return
    expected_checksum, *keys = metadata[CHECKSUM_KEY].split(" ")
    if compute_checksum(_serialize_metadata(metadata, keys), tensors) != expected_checksum:
        raise TensorFileError("its content does not match its SHA-256 checksum")


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], with_checksum: bool = True
) -> None:
    """Write the file atomically. Pass `with_checksum=False` for a format that has a checksum of its own."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if with_checksum:
        metadata = add_checksum(cpu_tensors, metadata)
    atomic.write_bytes(path, safetensors.torch.save(cpu_tensors, dict(metadata)))


def read_metadata(path: Path | str) -> dict[str, str]:
    """Return the metadata, unverified, without reading a tensor. Raise `TensorFileError` for an invalid header."""
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise TensorFileError(str(error)) from error


def load_tensors(path: Path | str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata. Raise `TensorFileError` for an invalid file or a checksum mismatch."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            # Copied, because Windows can neither replace nor delete a file that is still memory-mapped.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except SafetensorError as error:
        raise TensorFileError(str(error)) from error
    verify_checksum(tensors, metadata)
    return tensors, metadata
