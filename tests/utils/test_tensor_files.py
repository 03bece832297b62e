import pytest
import torch

from safeguard.dev.environment import ROOT
from safeguard.utils import tensor_files

STORED_PATHS = sorted([*ROOT.glob("tests/data/*.safetensors"), *ROOT.glob("demo/*.safetensors")])


@pytest.fixture
def saved_path(tmp_path):
    path = tmp_path / "new" / "file.safetensors"
    tensor_files.save_tensors(path, {"transposed": torch.arange(6.0).view(2, 3).T}, {"title": "first"})
    return path


def test_tensors_and_metadata_round_trip(saved_path):
    tensors, metadata = tensor_files.load_tensors(saved_path)
    assert torch.equal(tensors["transposed"], torch.arange(6.0).view(2, 3).T)
    assert metadata.keys() == {"title", tensor_files.CHECKSUM_KEY}
    assert tensor_files.read_metadata(saved_path) == metadata


def test_checksum_can_be_omitted(saved_path):
    tensor_files.save_tensors(saved_path, {"empty": torch.ones(0)}, {"title": "second"}, with_checksum=False)
    assert tensor_files.load_tensors(saved_path)[1] == {"title": "second"}


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: content[:-1],
        lambda content: content[:-1] + b"\xff",
        lambda content: content.replace(b"first", b"third"),
        lambda content: b"text",
    ],
    ids=["truncated", "changed_tensor", "changed_metadata", "other_format"],
)
def test_corrupt_file_raises(saved_path, corrupt_content):
    saved_path.write_bytes(corrupt_content(saved_path.read_bytes()))
    with pytest.raises(tensor_files.TensorFileError):
        tensor_files.load_tensors(saved_path)


def test_invalid_header_raises(saved_path):
    saved_path.write_bytes(b"text")
    with pytest.raises(tensor_files.TensorFileError):
        tensor_files.read_metadata(saved_path)


@pytest.mark.parametrize("path", STORED_PATHS, ids=lambda path: path.stem)
def test_stored_file_loads_and_verifies(path):
    tensors, metadata = tensor_files.load_tensors(path)
    assert tensors
    if metadata.get("format") == "safeguard-cat":
        assert tensor_files.compute_checksum(metadata["steering"], tensors, include_layout=False) == metadata["sha256"]
