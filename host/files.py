"""Resolves file names in ComfyUI's model and input directories."""

import re
from collections.abc import Collection, Container
from pathlib import Path

import folder_paths
from comfy.model_patcher import ModelPatcher

_MAX_STEM_LENGTH = 50


def normalize_separators(name: str) -> str:
    """Return `name` with slashes in place of the backslashes of a workflow or policy that was saved on Windows."""
    return name.replace("\\", "/")


def find_model_file(directory_name: str, filename: str) -> Path | None:
    """Return the path of `filename` in the search paths of `directory_name`, such as "loras", or None.

    ComfyUI resolves `..` and absolute paths inside the search path, so the result is never outside it.
    """
    # The unchanged name comes first, because a POSIX file name may contain a backslash.
    for candidate in (filename, normalize_separators(filename)):
        if path := folder_paths.get_full_path(directory_name, candidate):
            return Path(path)
    return None


def get_source_paths(patcher: ModelPatcher) -> list[str]:
    """Return the paths from which `patcher` was loaded, if its loader recorded its arguments."""
    if not patcher.cached_patcher_init:
        return []
    first_argument = next(iter(patcher.cached_patcher_init[1]), None)
    candidates = first_argument if isinstance(first_argument, list | tuple) else [first_argument]
    return [path for path in candidates if isinstance(path, str)]


def list_input_files(suffixes: Container[str]) -> dict[str, Path]:
    """Return the files directly in the input directory that have one of the lowercase `suffixes`, by name."""
    paths = Path(folder_paths.get_input_directory()).glob("*")
    return {path.name: path for path in sorted(paths) if path.suffix.lower() in suffixes and path.is_file()}


def resolve_input_file(name: str, suffixes: Collection[str]) -> Path:
    """Return the path of the input file `name`. Raise `ValueError` unless `list_input_files` has it."""
    if path := list_input_files(suffixes).get(name):
        return path
    raise ValueError(
        f"ComfyUI's input directory has no file {name!r}. Put it there, with a name that ends in one of "
        f"{', '.join(suffixes)}."
    )


def sanitize_stem(name: str) -> str:
    """Return the user-supplied `name` as a file stem, without separators or special characters."""
    return re.sub(r"[^\w-]+", "_", name).strip("_")[:_MAX_STEM_LENGTH]


def get_file_signature(path: Path | None) -> str:
    """Return the modification time and size, for a node's `fingerprint_inputs`. Return "" for None."""
    if not path:
        return ""
    status = path.stat()
    return f"{status.st_mtime_ns} {status.st_size}"
