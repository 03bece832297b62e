"""Starts the real ComfyUI, as a server on loopback or inside this process."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import requests

from ..utils import atomic
from .client import Client
from .environment import MODELS_DIRECTORY, ROOT, RUNTIME_DIRECTORY, SetupError

PACKAGES = ("nodes", "policy", "editor", "audit", "guards", "host", "models", "utils")
PACK_FILES = ("__init__.py", "pyproject.toml", *PACKAGES, "js", "demo", "example_workflows")
POLICY_RELATIVE_PATH = "user/__safeguard/policy.toml"  # relative to the base directory
START_TIMEOUT_SECONDS = 300
_LOG_TAIL_LENGTH = 4000  # characters


def _prepare_host_arguments(base_directory: Path, models_directory: Path = MODELS_DIRECTORY) -> list[str]:
    """Create both directories, and return the command-line arguments that make ComfyUI write only inside them."""
    for directory in (models_directory, base_directory / "custom_nodes", base_directory / "user"):
        directory.mkdir(parents=True, exist_ok=True)
    return [
        "--base-directory",
        str(base_directory),
        "--models-directory",
        str(models_directory),
        "--database-url",
        f"sqlite:///{base_directory / 'user' / 'comfyui.db'}",
        "--disable-api-nodes",
        "--use-pytorch-cross-attention",
        *shlex.split(os.environ.get("SAFEGUARD_COMFYUI_ARGS", "--cpu")),
    ]


def import_host() -> None:
    """Configure ComfyUI for use in this process. Call this before importing any other ComfyUI module."""
    import comfy.cli_args

    arguments = _prepare_host_arguments(RUNTIME_DIRECTORY / "in-process")
    comfy.cli_args.parser.parse_args(arguments, namespace=comfy.cli_args.args)


def copy_pack(destination: Path) -> None:
    """Replace `destination` with a copy of the pack. A symlink would need administrator rights on Windows."""
    shutil.rmtree(destination, ignore_errors=True)
    destination.mkdir(parents=True)
    for name in PACK_FILES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, destination / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy2(ROOT / name, destination / name)


def _resolve_port(port: int) -> int:
    """Return `port` if it is free, or any free port if `port` is 0."""
    try:
        with socket.create_server(("127.0.0.1", port)) as listener:
            return listener.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise SetupError(f"Cannot listen on port {port} ({error}). Choose another with --port.") from error


class Server(Client):
    """A client of a ComfyUI subprocess."""

    def __init__(self, port: int, process: subprocess.Popen[bytes], base_directory: Path) -> None:
        super().__init__(f"http://127.0.0.1:{port}")
        self.process = process
        self.base_directory = base_directory

    def wait_until_loaded(self) -> bool:
        """Wait until the server responds, and return whether it has loaded the pack."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                has_nodes = bool(self.get("/object_info/SafeguardCASG").json())
            except requests.ConnectionError:
                time.sleep(0.1)
            else:
                # With a policy, a pack that failed to load still rejects all prompts, and reports that in its status.
                return has_nodes or (self.base_directory / POLICY_RELATIVE_PATH).exists()
        return False


@contextmanager
def _run_server_process(
    python_path: Path,
    host_directory: Path,
    base_directory: Path,
    models_directory: Path,
    port: int,
    log_path: Path | None,
) -> Iterator[Server]:
    command = [str(python_path), str(host_directory / "main.py"), "--listen", "127.0.0.1", "--port", str(port)]
    command += _prepare_host_arguments(base_directory, models_directory)
    with log_path.open("w") if log_path else nullcontext() as log_file:
        process = subprocess.Popen(command, cwd=base_directory, stdout=log_file, stderr=log_file)
    try:
        running_server = Server(port, process, base_directory)
        if not running_server.wait_until_loaded():
            details = log_path.read_text(errors="replace")[-_LOG_TAIL_LENGTH:] if log_path else "Its output is above."
            raise SetupError(f"ComfyUI did not start with Safeguard loaded.\n{details}")
        yield running_server
    finally:
        process.terminate()
        process.wait()


def start_server(
    base_directory: Path,
    port: int = 0,
    pack_name: str = "safeguard",
    log_path: Path | None = None,
    policy: bytes | None = None,
) -> AbstractContextManager[Server]:
    """Install the pack and `policy` under `base_directory`, and return a context manager that runs ComfyUI there.

    The pack's directory is `custom_nodes/<pack_name>`. The server's output goes to `log_path`, or to the terminal.
    """
    port = _resolve_port(port)
    copy_pack(base_directory / "custom_nodes" / pack_name)
    if policy is None:
        (base_directory / POLICY_RELATIVE_PATH).unlink(missing_ok=True)
    else:
        atomic.write_bytes(base_directory / POLICY_RELATIVE_PATH, policy)
    host_directory = Path(os.environ["COMFYUI_PATH"])
    return _run_server_process(Path(sys.executable), host_directory, base_directory, MODELS_DIRECTORY, port, log_path)


def start_standalone_server(host_directory: Path, python_path: Path) -> AbstractContextManager[Server]:
    """Run the ComfyUI in `host_directory` as a user would: with its `custom_nodes` and `models`, on `python_path`."""
    return _run_server_process(
        python_path,
        host_directory,
        base_directory=host_directory,
        models_directory=host_directory / "models",
        port=_resolve_port(0),
        log_path=host_directory / "server.log",
    )
