"""`run.py test`: the linter, the import contracts, the type checker and the tests."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from .environment import ROOT, RUNTIME_DIRECTORY, print_status

WORKER_COUNT = 2  # each takes up to 8 GB
_CONFIG_PATH = ROOT / "pyproject.toml"


def _run_python(*arguments: str | Path, directory: Path = ROOT, **variables: str) -> bool:
    """Return whether the process succeeded."""
    process = subprocess.run([sys.executable, *arguments], cwd=directory, env=os.environ | variables, check=False)
    return process.returncode == 0


@contextmanager
def _copy_as_package() -> Iterator[Path]:
    """Yield a directory that holds the source as the package `safeguard`, whatever the checkout's name is."""
    with tempfile.TemporaryDirectory() as directory:
        ignored_patterns = shutil.ignore_patterns(".*", "tests", "*.safetensors")
        shutil.copytree(ROOT, Path(directory, "safeguard"), ignore=ignored_patterns)
        yield Path(directory)


def check_style() -> bool:
    is_lint_clean = _run_python("-m", "ruff", "check", "--no-cache", ".")
    is_formatted = _run_python("-m", "ruff", "format", "--check", "--no-cache", ".")
    return is_lint_clean and is_formatted


def check_imports() -> bool:
    entry_point = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    with _copy_as_package() as directory:
        return _run_python("-c", entry_point, _CONFIG_PATH, "--no-cache", "--no-logo", directory=directory)


def check_types() -> bool:
    options = ("--config-file", _CONFIG_PATH, "--cache-dir", RUNTIME_DIRECTORY / "mypy")
    with _copy_as_package() as directory:
        return _run_python("-m", "mypy", *options, "safeguard", directory=directory)


def run_tests() -> bool:
    options = ("-c", str(ROOT / "tests/pytest.ini"), "-n", str(WORKER_COUNT), *sys.argv[1:])
    thread_count = max(1, (psutil.cpu_count() or 1) // WORKER_COUNT)
    launcher = ROOT / "dev/launch"
    return _run_python(launcher, "pytest", *options, directory=ROOT / "tests", OMP_NUM_THREADS=str(thread_count))


def main() -> int:
    steps = {"ruff": check_style, "import-linter": check_imports, "mypy": check_types, "pytest": run_tests}
    failed_steps = []
    for name, run_step in steps.items():
        print_status(name)
        if not run_step():
            failed_steps.append(name)
    if failed_steps:
        print_status(f"Failed: {', '.join(failed_steps)}")
    return len(failed_steps)


if __name__ == "__main__":
    sys.exit(main())
