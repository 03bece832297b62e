"""Try and develop Safeguard. Every command installs its requirements in .runtime/."""

import argparse
import sys
from typing import NamedTuple

from dev import environment

INTERRUPTED_EXIT_CODE = 130


class Command(NamedTuple):
    module: str
    extras: tuple[str, ...]  # the NAME of every dev/requirements-NAME.txt to install
    help: str


COMMANDS = {
    "demo": Command("dev.demo.show", (), "write a before/after image from a real ComfyUI server"),
    "test": Command(
        "dev.check",
        ("test", "peers", "browser"),
        "run the linter, the type checker and all tests; other arguments go to pytest",
    ),
    "serve": Command(
        "dev.serve", (), "start ComfyUI on loopback with the pack and the demo model (--port N, --policy FILE)"
    ),
    "bench": Command("benchmarks.run", ("bench", "peers", "browser"), "run one benchmark by name, or all of them"),
    "train": Command("dev.demo.train", (), "retrain the demo model"),
    "fit": Command("dev.demo.fit_guards", (), "refit the demo workflows' steering file and LoRA"),
    "examples": Command("dev.examples", ("browser",), "regenerate example_workflows/ in the real editor"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.help, add_help=False)
    arguments, command_arguments = parser.parse_known_args()
    command = COMMANDS[arguments.command]
    try:
        return environment.run_module(f"safeguard.{command.module}", command_arguments, command.extras)
    except environment.SetupError as error:
        print(f"Set-up failed: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_CODE


if __name__ == "__main__":
    sys.exit(main())
