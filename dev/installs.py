"""Installs the pack as users do, into a clean copy of ComfyUI and a clean Python environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterator
from importlib.metadata import Distribution, PackageNotFoundError, distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement

from .demo import model
from .environment import MODELS_DIRECTORY, PYTHON_PATH, ROOT, VENV_DIRECTORY, read_requirements

_DOWNLOADED_MODEL_NAMES = ("pp-ocr", "toxic-bert", "t5-base")
_USER_DATA_NAMES = {"models", "custom_nodes", "user", "output", "temp", "venv", ".venv", ".git"}


def _run_command(*command: str | Path, cwd: Path, **variables: str) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stdout}\n{result.stderr}")
    return result


def create_repository(directory: Path) -> Path:
    """Commit a copy of the working tree, uncommitted changes included, to a new repository in `directory`."""
    shutil.copytree(ROOT, directory, ignore=shutil.ignore_patterns(".git", ".runtime", "__pycache__"))
    config_options = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    _run_command("git", "init", cwd=directory)
    _run_command("git", "add", "--all", cwd=directory)
    _run_command("git", *config_options, "commit", "--message", "test", cwd=directory)
    return directory


def run_comfy_cli(*arguments: str, cwd: Path) -> str:
    """Run comfy-cli without telemetry and with the parent of `cwd` as its home. Return its stdout and stderr."""
    home = str(cwd.parent)
    variables = {"HOME": home, "USERPROFILE": home, "DO_NOT_TRACK": "1", "COMFY_NO_UPDATE_CHECK": "1"}
    result = _run_command(sys.executable, "-m", "comfy_cli", "--skip-prompt", *arguments, cwd=cwd, **variables)
    return result.stdout + result.stderr


def clone_repository(source: Path, destination: Path) -> None:
    _run_command("git", "clone", source.as_uri(), destination, cwd=source)


def create_clean_host(directory: Path) -> Path:
    """Copy ComfyUI to `directory` without its models and node packs.

    The models that Safeguard downloads are symlinked, because downloading them takes minutes.
    """
    source = os.environ["COMFYUI_PATH"]
    shutil.copytree(source, directory, ignore=lambda parent, _: _USER_DATA_NAMES if parent == source else ())
    for subdirectory in ("custom_nodes", "models/safeguard"):
        (directory / subdirectory).mkdir(parents=True)
    model.install_with_text_check()
    for name in _DOWNLOADED_MODEL_NAMES:
        (directory / "models/safeguard" / name).symlink_to(MODELS_DIRECTORY / "safeguard" / name)
    return directory


def resolve_requirements(path: Path) -> Iterator[tuple[Requirement, Distribution]]:
    """Yield every direct or transitive requirement of the file `path`, with its installed distribution."""
    pending = [(Requirement(line), "") for line in read_requirements(path)]
    visited = set()
    for requirement, extra in pending:
        if (str(requirement), extra) in visited:
            continue
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        visited.add((str(requirement), extra))
        try:
            installed_distribution = distribution(requirement.name)
        except PackageNotFoundError:  # ComfyUI's templates are not installed.
            continue
        yield requirement, installed_distribution
        for line in installed_distribution.requires or ():
            pending += [(Requirement(line), requested_extra) for requested_extra in ("", *requirement.extras)]


class HostEnvironment:
    """A virtual environment with only ComfyUI's requirements.

    They take gigabytes, so they are symlinks to the packages of the running environment.
    """

    def __init__(self, directory: Path) -> None:
        venv.create(directory, symlinks=True)
        source_site_packages = Path(sysconfig.get_path("purelib"))
        self.python_path = directory / PYTHON_PATH.relative_to(VENV_DIRECTORY)
        self.site_packages = directory / source_site_packages.relative_to(sys.prefix)
        top_level_names: set[str] = set()
        for _, package in resolve_requirements(Path(os.environ["COMFYUI_PATH"], "requirements.txt")):
            top_level_names.update(file.parts[0] for file in package.files or ())
        for name in top_level_names - {"..", "__pycache__"}:
            (self.site_packages / name).symlink_to(source_site_packages / name)

    def get_package_versions(self) -> dict[str, str]:
        return {package.name: package.version for package in distributions(path=[str(self.site_packages)])}

    def run_pip(self, *arguments: str | Path) -> str:
        """Run pip on this environment, and return its stdout."""
        result = _run_command(
            sys.executable, "-m", "pip", "--python", self.python_path, *arguments, cwd=self.site_packages.parent
        )
        return result.stdout
