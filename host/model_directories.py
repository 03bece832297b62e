"""The pack's entries in ComfyUI's `folder_paths`, which are registered on first use and never at import."""

from dataclasses import dataclass
from pathlib import Path

import folder_paths

from . import downloads, files


@dataclass(frozen=True)
class ModelDirectory:
    """A directory of safetensors files. Users can add search paths under `name` in extra_model_paths.yaml."""

    name: str
    subdirectory: str  # The default location, relative to models/safeguard.

    def ensure_registered(self) -> None:
        """Put the default location first in the search paths, unless the entry is already registered."""
        # An entry that extra_model_paths.yaml created has no suffixes.
        _, suffixes = folder_paths.folder_names_and_paths.get(self.name, ((), ()))
        if not suffixes:
            folder_paths.add_model_folder_path(
                self.name, str(downloads.get_model_directory(self.subdirectory)), is_default=True
            )
            folder_paths.folder_names_and_paths[self.name][1].add(".safetensors")
            folder_paths.filename_list_cache.pop(self.name, None)

    def get_path(self) -> Path:
        """Return the directory in which new files are saved."""
        self.ensure_registered()
        return Path(folder_paths.get_folder_paths(self.name)[0])

    def list_files(self) -> list[str]:
        """Return the relative names of the files in all search paths."""
        self.ensure_registered()
        return list(folder_paths.get_filename_list(self.name))

    def find_file(self, filename: str) -> Path | None:
        """See `files.find_model_file`."""
        self.ensure_registered()
        return files.find_model_file(self.name, filename)
