"""Installing requirements.txt must not make pip replace a package that ComfyUI has, also in an old installation."""

import os
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from safeguard.dev.environment import ROOT, read_requirements
from safeguard.dev.installs import resolve_requirements

# docs/install.md lists the same. Any other package of ComfyUI's must be accepted in every version.
OLDEST_VERSIONS = {
    "numpy": "1.26.0",
    "packaging": "22.0",
    "pillow": "9.0.0",
    "pydantic": "2.0",
    "regex": "2023.10.3",
    "torch": "2.0.0",
    "typing-extensions": "4.0.0",
}
FUTURE_VERSION = "9999"


@pytest.fixture(scope="module")
def host_package_names():
    resolved = resolve_requirements(Path(os.environ["COMFYUI_PATH"], "requirements.txt"))
    return {canonicalize_name(requirement.name) for requirement, _ in resolved}


def find_restrictive_requirements(path, host_package_names):
    """Return the requirements, of the file `path` and of the packages that it adds, that exclude a host's version."""
    lines = set(read_requirements(path))
    for requirement, distribution in resolve_requirements(path):
        if canonicalize_name(requirement.name) not in host_package_names:
            lines.update(distribution.requires or ())
    restrictive_requirements = []
    for requirement in map(Requirement, sorted(lines)):
        name = canonicalize_name(requirement.name)
        is_active = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        versions = (OLDEST_VERSIONS.get(name, "0"), FUTURE_VERSION)
        if name in host_package_names and is_active and not all(map(requirement.specifier.contains, versions)):
            restrictive_requirements.append(str(requirement))
    return restrictive_requirements


def test_requirements_accept_all_supported_host_package_versions(host_package_names):
    assert find_restrictive_requirements(ROOT / "requirements.txt", host_package_names) == []


def test_direct_and_transitive_bounds_are_detected(host_package_names, tmp_path, monkeypatch):
    metadata_directory = tmp_path / "word_filter-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: word-filter\nVersion: 1.0\nRequires-Dist: regex>=2026.9.10\n")
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "requirements.txt"
    path.write_text("word-filter\nnumpy<3\ntqdm>=4\nscipy\n")
    assert find_restrictive_requirements(path, host_package_names) == ["numpy<3", "regex>=2026.9.10", "tqdm>=4"]
