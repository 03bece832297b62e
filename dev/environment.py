"""Finds or downloads ComfyUI, and builds its Python environment. This module uses only the standard library."""

import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

ROOT = Path(__file__).resolve().parents[1]
RUNTIME_DIRECTORY = ROOT / ".runtime"
VENV_DIRECTORY = RUNTIME_DIRECTORY / "venv"
PYTHON_PATH = VENV_DIRECTORY / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PINNED_HOST_DIRECTORY = RUNTIME_DIRECTORY / "ComfyUI-0.30.0"
MODELS_DIRECTORY = RUNTIME_DIRECTORY / "models"

# The templates are large and unused. torchaudio lags behind torch, so pip would downgrade torch to satisfy it.
_EXCLUDED_HOST_REQUIREMENTS = re.compile(r"comfyui-workflow-templates|torchaudio")


class SetupError(Exception):
    """Set-up cannot continue. The message gives the cause and the remedy."""


def print_status(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def _run_setup_step(description: str, command: Sequence[str | Path]) -> None:
    print_status(description)
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
        raise SetupError(f"{description} failed; the cause is printed above. Fix it and run the command again.")


def _is_comfyui_directory(directory: Path) -> bool:
    return all((directory / name).exists() for name in ("main.py", "comfy", "requirements.txt"))


def find_user_host(pack_directory: Path = ROOT) -> Path | None:
    """Return the ComfyUI that COMFYUI_PATH names, else the one that contains `pack_directory`, else None."""
    if configured_path := os.environ.get("COMFYUI_PATH"):
        directory = Path(configured_path).expanduser().resolve()
        if not _is_comfyui_directory(directory):
            raise SetupError(
                f"COMFYUI_PATH is {configured_path!r}, which holds no ComfyUI. "
                "Set it to the directory that contains ComfyUI's main.py, or unset it to use the pinned copy."
            )
        return directory
    enclosing_directory = pack_directory.parent.parent
    if pack_directory.parent.name == "custom_nodes" and _is_comfyui_directory(enclosing_directory):
        return enclosing_directory
    return None


def _extract_vendored_host(archive_path: Path, destination: Path) -> None:
    """Extract the files under `*/vendor/ComfyUI` of a source distribution to `destination`."""
    with tarfile.open(archive_path) as archive:
        for member in archive:
            parts = PurePosixPath(member.name).parts
            if parts[1:3] == ("vendor", "ComfyUI") and (member_file := archive.extractfile(member)):
                target_path = destination.joinpath(*parts[3:])
                target_path.parent.mkdir(parents=True, exist_ok=True)
                target_path.write_bytes(member_file.read())


def _download_pinned_host() -> None:
    # Not from `tempfile`, whose directories give their files an owner-only ACL on Windows.
    staging_directory = RUNTIME_DIRECTORY / f".staging-{os.getpid()}"
    staging_directory.mkdir(exist_ok=True)
    try:
        download_options: list[str | Path] = ["--no-deps", "--ignore-requires-python", "--require-hashes"]
        download_options += ["--dest", staging_directory, "-r", ROOT / "dev/requirements-host.txt"]
        _run_setup_step(
            "Downloading ComfyUI and checking its hash", [PYTHON_PATH, "-m", "pip", "download", *download_options]
        )
        staged_host = staging_directory / "ComfyUI"
        _extract_vendored_host(next(staging_directory.glob("*.tar.gz")), staged_host)
        # Without this, every start takes 4 s longer where PYTHONDONTWRITEBYTECODE is set.
        _run_setup_step(
            "Compiling ComfyUI", [PYTHON_PATH, "-m", "compileall", "-q", "-d", PINNED_HOST_DIRECTORY, staged_host]
        )
        staged_host.rename(PINNED_HOST_DIRECTORY)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def read_requirements(path: Path) -> list[str]:
    """Return the lines of a requirements file, without comments and blank lines."""
    lines = (line.partition("#")[0].strip() for line in path.read_text(encoding="utf-8").splitlines())
    return [line for line in lines if line]


def _install_packages(group_name: str, pip_arguments: Sequence[str]) -> None:
    """Run `pip install`, unless it last succeeded for `group_name` with the same `pip_arguments`."""
    digest_path = VENV_DIRECTORY / f"{group_name}.installed"
    digest = hashlib.sha256("\n".join(pip_arguments).encode()).hexdigest()
    if not digest_path.exists() or digest_path.read_text() != digest:
        _run_setup_step(f"Installing the {group_name} packages", [PYTHON_PATH, "-m", "pip", "install", *pip_arguments])
        digest_path.write_text(digest)


def prepare(extras: Sequence[str]) -> Path:
    """Install whatever is missing, and return ComfyUI's directory.

    For every NAME in `extras`, dev/requirements-NAME.txt is installed too.
    """
    if sys.version_info < (3, 10):  # noqa: UP036
        raise SetupError("ComfyUI needs Python 3.10 or newer. Run this with a newer Python.")
    host_directory = find_user_host() or PINNED_HOST_DIRECTORY
    creation_marker = VENV_DIRECTORY / "created"
    if not (creation_marker.exists() and PYTHON_PATH.exists()):
        _run_setup_step(
            f"Creating a Python environment in {VENV_DIRECTORY}",
            [sys.executable, "-m", "venv", "--clear", VENV_DIRECTORY],
        )
        creation_marker.touch()
    if not host_directory.exists():
        _download_pinned_host()

    host_requirements = [
        line
        for line in read_requirements(host_directory / "requirements.txt")
        if not _EXCLUDED_HOST_REQUIREMENTS.match(line)
    ]
    _install_packages("ComfyUI and Safeguard", host_requirements + read_requirements(ROOT / "requirements.txt"))
    _install_packages("audio", ["--no-deps", "torchaudio"])
    for extra in extras:
        _install_packages(extra, read_requirements(ROOT / f"dev/requirements-{extra}.txt"))
    return host_directory


def run_module(module: str, arguments: Sequence[str], extras: Sequence[str]) -> int:
    """Run `module` in the environment that `prepare(extras)` builds, and return its exit code."""
    host_directory = prepare(extras)
    variables = os.environ | {"COMFYUI_PATH": str(host_directory), "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"}
    if host_directory != PINNED_HOST_DIRECTORY:
        variables["PYTHONDONTWRITEBYTECODE"] = "1"  # Write nothing into a user's ComfyUI.
    with subprocess.Popen([PYTHON_PATH, ROOT / "dev/launch", module, *arguments], env=variables) as process:
        # Forward SIGTERM, so that terminating run.py also stops any server that the module started.
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        return process.wait()
