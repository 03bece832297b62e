"""File name resolution and the registration of model directories."""

import os
from pathlib import Path
from unittest.mock import Mock

import folder_paths
import pytest
from torch import nn

from safeguard.host import auxiliary_models, files
from safeguard.host.model_directories import ModelDirectory

DIRECTORY = ModelDirectory("safeguard_example", "example")


@pytest.fixture(autouse=True)
def isolated_folder_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "models_dir", str(tmp_path))
    monkeypatch.setattr(folder_paths, "folder_names_and_paths", {})
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def test_directory_is_registered_once_on_first_use(tmp_path):
    expected_path = tmp_path / "safeguard" / "example"
    assert DIRECTORY.get_path() == DIRECTORY.get_path() == expected_path
    assert folder_paths.folder_names_and_paths == {DIRECTORY.name: ([str(expected_path)], {".safetensors"})}


def test_extra_model_paths_are_searched_after_default_directory(tmp_path):
    extra_path = create_file(tmp_path / "extra" / "shared.safetensors")
    create_file(tmp_path / "extra" / "notes.txt")
    # ComfyUI makes this call for each entry of extra_model_paths.yaml.
    folder_paths.add_model_folder_path(DIRECTORY.name, str(extra_path.parent))
    assert DIRECTORY.find_file(extra_path.name) == extra_path
    assert DIRECTORY.list_files() == [extra_path.name]
    assert DIRECTORY.get_path() == tmp_path / "safeguard" / "example"


@pytest.mark.parametrize("filename", ["a/b/file.safetensors", "a\\b\\file.safetensors", "a\\b/file.safetensors"])
def test_backslashes_resolve_as_slashes(filename):
    path = create_file(DIRECTORY.get_path() / "a" / "b" / "file.safetensors")
    assert files.find_model_file(DIRECTORY.name, filename) == path


@pytest.mark.skipif(os.name == "nt", reason="A backslash is a separator on Windows.")
def test_posix_filename_with_backslash_resolves():
    path = create_file(DIRECTORY.get_path() / "a\\file.safetensors")
    assert DIRECTORY.find_file(path.name) == path


@pytest.mark.parametrize("separator", ["/", "\\"], ids=["slash", "backslash"])
def test_file_outside_search_paths_is_not_found(separator):
    create_file(DIRECTORY.get_path() / "a" / "inside.safetensors")
    outside_path = create_file(DIRECTORY.get_path().parent / "outside.safetensors")
    for filename in ("../outside.safetensors", "a/../../outside.safetensors", outside_path.as_posix()):
        assert DIRECTORY.find_file(filename.replace("/", separator)) is None


def test_repository_id_with_backslash_resolves_as_with_slash():
    create_model = Mock(return_value=nn.Linear(1, 1))
    auxiliary_models.load_named_model("owner\\model@v1", create_model, "classifier", "example")
    assert create_model.call_args.args == ("owner/model",)
    assert create_model.call_args.kwargs["revision"] == "v1"


@pytest.mark.parametrize("model_name", ["..\\outside", "a\\..\\..\\outside", "a\\..", "\\outside"])
def test_model_name_cannot_leave_models_directory(tmp_path, model_name):
    for directory in ("outside", "safeguard/a"):
        Path(tmp_path, directory).mkdir(parents=True)
    with pytest.raises(ValueError, match="There is no classifier"):
        auxiliary_models.load_named_model(model_name, Mock(), "classifier", "example")
