"""Measures what the pack adds to ComfyUI's start-up, in a new process and without cached bytecode."""

import json
import subprocess
import sys
from argparse import Namespace
from typing import Any

from ..dev.environment import ROOT
from . import table


def measure_startup() -> dict[str, Any]:
    """Return the report that `dev.load_pack` prints."""
    command = [sys.executable, str(ROOT / "dev/launch"), "safeguard.dev.load_pack"]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def run_benchmark(_: Namespace) -> None:
    table.print_header("Start-up", "Seconds added", "Packages imported")
    report = measure_startup()
    table.print_row(f"{report['seconds']:.3f}", ", ".join(report["imported"]) or "none")
