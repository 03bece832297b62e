"""`run.py serve`: ComfyUI on loopback, with the pack and the demo model installed."""

import argparse
import sys
from pathlib import Path

from . import comfyui
from .demo import model
from .environment import RUNTIME_DIRECTORY, SetupError, print_status


def _read_policy(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"The policy cannot be read ({error}). Give --policy the path of a TOML file.") from error


def _print_policy_status(server: comfyui.Server) -> None:
    if server.session.get(f"{server.url}/safeguard/status", timeout=60).ok:
        print_status(f"The policy is in force, from a copy in {server.base_directory / comfyui.POLICY_RELATIVE_PATH}.")
    else:
        print_status("The policy is not in force, and all prompts are rejected. The cause is above.")


def main() -> None:
    parser = argparse.ArgumentParser("run.py serve")
    parser.add_argument("--port", type=int, default=8188)
    parser.add_argument("--policy", type=Path, metavar="FILE", help="an operator's policy to enforce")
    arguments = parser.parse_args()
    policy = _read_policy(arguments.policy) if arguments.policy else None
    model.install_weights()
    with comfyui.start_server(RUNTIME_DIRECTORY / "serve", arguments.port, policy=policy) as server:
        if policy is not None:
            _print_policy_status(server)
        print_status(f"Open {server.url}, and choose a demo under Templates. Ctrl+C stops the server.")
        from .demo import harm_classifier  # Last, because it is slow to import and trains on first use.

        harm_classifier.install_classifier()
        sys.exit(server.process.wait())


if __name__ == "__main__":
    main()
