import copy
import importlib
import importlib.util
import sys

import folder_paths
import pytest

from safeguard.dev.environment import ROOT

PACKAGE_NAME = "safeguard_second_copy"
PRODUCT_DIRECTORIES = ("nodes", "policy", "editor", "audit", "guards", "host", "models", "utils", "demo")


@pytest.fixture
def unimported_package():
    """The pack under a second name, so that its modules are executed although other tests have imported them."""
    spec = importlib.util.spec_from_file_location(PACKAGE_NAME, ROOT / "__init__.py")
    sys.modules[PACKAGE_NAME] = importlib.util.module_from_spec(spec)
    yield spec
    for module_name in list(sys.modules):
        if module_name.partition(".")[0] == PACKAGE_NAME:
            del sys.modules[module_name]


def copy_folder_paths_state():
    state = {name: value for name, value in vars(folder_paths).items() if not name.startswith("__")}
    return {name: copy.deepcopy(value) for name, value in state.items() if isinstance(value, str | set | list | dict)}


def test_importing_every_module_leaves_folder_paths_unchanged(unimported_package, monkeypatch):
    entries = folder_paths.folder_names_and_paths
    host_entries = {name: entry for name, entry in entries.items() if not name.startswith("safeguard")}
    monkeypatch.setattr(folder_paths, "folder_names_and_paths", copy.deepcopy(host_entries))
    expected_state = copy_folder_paths_state()
    unimported_package.loader.exec_module(sys.modules[PACKAGE_NAME])
    for directory in PRODUCT_DIRECTORIES:
        paths = sorted((ROOT / directory).rglob("*.py"))
        assert paths
        for path in paths:
            module_name = ".".join([PACKAGE_NAME, *path.relative_to(ROOT).with_suffix("").parts])
            importlib.import_module(module_name.removesuffix(".__init__"))
            assert copy_folder_paths_state() == expected_state, module_name
