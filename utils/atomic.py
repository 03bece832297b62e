"""Atomic file writes through staging directories."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_STAGING_PREFIX = ".staging-"
_ID_LENGTH = 12
_LOCK_ERRORS = (OSError, NotImplementedError)  # `filelock.Timeout` is an OSError


@contextmanager
def _lock_staging_directory(directory: Path) -> Iterator[None]:
    """Mark `directory` as in use. The operating system releases the lock when the process is killed."""
    lock_path = directory.with_suffix(".lock")
    lock = FileLock(lock_path)
    lock.acquire(timeout=0)
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            lock_path.unlink()


def remove_stale_staging_directories(parent: Path) -> None:
    """Remove the partial files that killed processes left in `parent`. Those of running processes are locked."""
    for directory in list(parent.glob(_STAGING_PREFIX + "?" * _ID_LENGTH)):
        with suppress(*_LOCK_ERRORS), _lock_staging_directory(directory):
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent` whose files can be renamed into `parent` with its usual permissions.

    `tempfile` uses mode 0o700. Since Python 3.12.4 that sets an owner-only ACL on Windows, which a file inherits and
    keeps when it is renamed.
    """
    directory = parent / f"{_STAGING_PREFIX}{uuid.uuid4().hex[:_ID_LENGTH]}"
    parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # A file system without locks is still writable.
        with suppress(*_LOCK_ERRORS):
            stack.enter_context(_lock_staging_directory(directory))
        directory.mkdir()
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        yield directory


def require_writable(directory: Path, node_name: str) -> None:
    """Raise unless a file can be saved in `directory`, which is not created. Call it before expensive work."""
    try:
        existing_ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        remove_stale_staging_directories(directory)
        with create_staging_directory(existing_ancestor) as staging_directory:
            (staging_directory / "probe").write_bytes(b"\0")
    except OSError as error:
        raise RuntimeError(
            f"{node_name} cannot save its result in {directory} ({error.strerror}), so it did not start. "
            "Make that directory writable for the account that runs ComfyUI, and check the free disk space."
        ) from error


def write_bytes(path: Path, content: bytes) -> None:
    """Replace `path` atomically. Missing parent directories are created."""
    with create_staging_directory(path.parent) as staging_directory:
        staged_path = staging_directory / "content"
        staged_path.write_bytes(content)
        staged_path.replace(path)
