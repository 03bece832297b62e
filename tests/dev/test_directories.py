"""Redirecting the directories of the in-process ComfyUI."""

import folder_paths
import pytest

from safeguard.dev.directories import redirect_directories
from safeguard.guards.cat import storage as cat_storage
from safeguard.guards.text_layers import cache as text_layers_cache


@pytest.mark.parametrize("is_registered", [False, True], ids=["unregistered", "registered"])
@pytest.mark.parametrize("model_directory", [cat_storage.DIRECTORY, text_layers_cache.DIRECTORY], ids=["cat", "text"])
def test_model_directory_is_redirected_and_restored(model_directory, is_registered, tmp_path, monkeypatch):
    other_entries = dict(folder_paths.folder_names_and_paths)
    other_entries.pop(model_directory.name, None)
    monkeypatch.setattr(folder_paths, "folder_names_and_paths", other_entries)
    if is_registered:
        model_directory.ensure_registered()
    with redirect_directories(tmp_path):
        assert model_directory.get_path() == tmp_path / model_directory.subdirectory
    assert model_directory.get_path().is_relative_to(folder_paths.models_dir)
