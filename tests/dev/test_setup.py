"""Importing the pack, and run.py's set-up."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import requires, version

import pytest
from packaging.requirements import Requirement

from safeguard.benchmarks import start
from safeguard.dev import comfyui, environment
from safeguard.dev.environment import ROOT, SetupError
from safeguard.dev.once import create_once

# Arguments: the pack's directory, and the modules to import. The pack's __init__.py is not executed.
IMPORT_SCRIPT = """
import importlib, sys, types
sys.modules["pack"] = types.ModuleType("pack")
sys.modules["pack"].__path__ = [sys.argv[1]]
sys.modules.update(cv2=None, onnxruntime=None, rapidocr=None, easyocr=None)
for name in sys.argv[2:]:
    importlib.import_module(name)
"""


def test_loading_pack_opens_no_socket_and_imports_no_heavy_package():
    report = start.measure_startup()
    assert report["loaded"]
    assert report["network"] == []
    assert set(report["imported"]) - sys.stdlib_module_names <= {"comfy_config"}


def test_models_and_utils_import_without_comfyui_opencv_or_onnxruntime():
    module_names = []
    for package in ("models", "utils"):
        for path in (ROOT / package).rglob("[a-z]*.py"):
            module_names.append(".".join(("pack", *path.relative_to(ROOT).with_suffix("").parts)))
    # ComfyUI is not on the subprocess's sys.path, and -I ignores PYTHONPATH.
    subprocess.run([sys.executable, "-I", "-c", IMPORT_SCRIPT, ROOT, *module_names], check=True)


def test_requirements_do_not_replace_torch_opencv_or_onnxruntime():
    pending = [Requirement(line) for line in (ROOT / "requirements.txt").read_text().splitlines()]
    names = set()
    for requirement in pending:
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        if requirement.name == "torch":
            # pip keeps the installed torch if it satisfies the specifier. 2.4.0 is the oldest that ComfyUI supports.
            assert requirement.specifier.contains("2.4.0")
            assert requirement.specifier.contains(version("torch"))
        elif requirement.name not in names:
            names.add(requirement.name)
            pending += map(Requirement, requires(requirement.name) or [])
    assert "numpy" in names
    assert not [name for name in names - {"torchmetrics"} if name.lower().startswith(("torch", "opencv", "onnx"))]


def test_missing_host_fails_test_command(tmp_path):
    variables = os.environ | {"COMFYUI_PATH": str(tmp_path)}
    result = subprocess.run([sys.executable, ROOT / "run.py", "test"], env=variables, capture_output=True, text=True)
    assert result.returncode == 1
    assert "holds no ComfyUI" in result.stderr


def test_comfyui_path_takes_precedence_over_enclosing_host(tmp_path, monkeypatch):
    for name in ("main.py", "comfy", "requirements.txt"):
        (tmp_path / name).touch()
    pack_directory = tmp_path / "custom_nodes" / "pack"
    assert environment.find_user_host(pack_directory).samefile(os.environ["COMFYUI_PATH"])
    monkeypatch.delenv("COMFYUI_PATH")
    assert environment.find_user_host(pack_directory) == tmp_path
    assert environment.find_user_host(tmp_path / "elsewhere" / "pack") is None


def test_port_in_use_is_rejected(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(SetupError, match="--port"):
        comfyui.start_server(tmp_path, listener.getsockname()[1]).__enter__()


def test_concurrent_workers_create_directory_once(tmp_path):
    created_paths = []

    def create_directory(path):
        created_paths.append(path)
        path.mkdir()
        time.sleep(0.1)
        (path / "weights").touch()

    def create_and_check(path):
        create_once(path, create_directory)
        return (path / "weights").exists()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(create_and_check, [tmp_path / "model"] * 4))
    assert len(created_paths) == 1
