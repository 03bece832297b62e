"""Creates a file or directory on first use, safely across concurrent processes."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from ..utils import atomic


def create_once(target_path: Path, create: Callable[[Path], object]) -> None:
    """Unless `target_path` exists, call `create` on a staging path and rename that to `target_path`.

    Concurrent callers block until `target_path` is complete.
    """
    target_path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target_path.with_name(f".{target_path.name}.lock")):
        if not target_path.exists():
            with atomic.create_staging_directory(target_path.parent) as staging_directory:
                staged_path = staging_directory / target_path.name
                create(staged_path)
                staged_path.rename(target_path)
