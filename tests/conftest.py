import ctypes
import json
import platform
import zipfile
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from safeguard.dev import browser, comfyui, installs
from safeguard.dev.demo import model
from safeguard.dev.environment import ROOT

# By name: the parameter number of mallopt(3), and the value in bytes.
MALLOC_PARAMETERS = {"TRIM_THRESHOLD": (-1, 512 << 20), "TOP_PAD": (-2, 64 << 20), "MMAP_THRESHOLD": (-3, 32 << 20)}


def configure_malloc():
    """Make glibc retain freed memory in this process. By default, each OCR call causes about 10,000 page faults.

    The servers keep the defaults, because retained memory would hide a leak from a test that measures their RSS.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter_number, byte_count in MALLOC_PARAMETERS.values():
            ctypes.CDLL(None).mallopt(parameter_number, byte_count)


configure_malloc()

# A missing ComfyUI fails here, before any test is collected.
comfyui.import_host()

from safeguard.dev import random_models  # noqa: E402

from support import qwen_image_21, workloads  # noqa: E402

random_models.SPECS["Qwen-Image 2.1"] = qwen_image_21.SPEC

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


# These groups take minutes, so they run first. Started late, one of them would leave the other worker idle.
SLOWEST_GROUPS = (
    "installed_pack",
    "test_policy_bypass_attempts",
    "test_text_lora_train",
    "test_cat",
    "test_cat_compatibility",
    "test_policy_guards",
    "test_demo_model",
    "test_audit",
)
# By default, every test module is a separate group.
GROUP_BY_MODULE = {
    # These use the same fitted steerings.
    "test_families": "test_cat_compatibility",
    "test_conditioning": "test_cat_compatibility",
    "test_audit_compatibility": "test_cat_compatibility",
    "test_word_swap": "test_cat_compatibility",
    # These use the demo harm classifier, whose training blocks the other worker, or the SAFREE calibration of t5-base.
    "test_audit_server": "test_audit",
    "test_safree": "test_audit",
}


def get_worker_group(item):
    """Return the xdist group of a test, so that tests that share an expensive fixture run on the same worker."""
    if "packed_repository" in item.fixturenames:
        return "installed_pack"
    return GROUP_BY_MODULE.get(item.path.stem, item.path.stem)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: get_worker_group(item) not in SLOWEST_GROUPS)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(get_worker_group(item)))


@pytest.fixture(autouse=True)
def inference_mode():
    """ComfyUI executes nodes in inference mode."""
    with torch.inference_mode():
        yield


@pytest.fixture(scope="session")
def demo():
    from safeguard.dev.demo.sampling import DemoModel

    with torch.inference_mode():
        return DemoModel()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    model.install_weights()
    base_directory = tmp_path_factory.mktemp("server")
    pack_name = "My Safeguard-v1.0 (copy)"
    server_context = comfyui.start_server(base_directory, pack_name=pack_name, log_path=base_directory / "server.log")
    workloads.reduce_server_workloads(base_directory / "custom_nodes" / pack_name)
    with server_context as client:
        yield client


@pytest.fixture(scope="session")
def packed_repository(tmp_path_factory):
    """A git repository of the pack, with the node.zip that comfy-cli builds from it."""
    repository = installs.create_repository(tmp_path_factory.mktemp("source") / "repository")
    installs.run_comfy_cli("node", "pack", cwd=repository)
    return repository


class Installation(NamedTuple):
    environment: installs.HostEnvironment
    initial_versions: dict[str, str]  # by package name, before the pack's requirements were installed


@pytest.fixture(scope="session")
def installation(packed_repository, tmp_path_factory):
    """A Python environment with only ComfyUI's requirements and the pack's."""
    environment = installs.HostEnvironment(tmp_path_factory.mktemp("python"))
    initial_versions = environment.get_package_versions()
    pip_arguments = ("install", "--no-compile", "-r", packed_repository / "requirements.txt")
    # A dry run first, because replacing a symlinked package would damage the original.
    report = json.loads(environment.run_pip(*pip_arguments, "--dry-run", "--quiet", "--report", "-"))
    assert not initial_versions.keys() & {package["metadata"]["name"] for package in report["install"]}
    environment.run_pip(*pip_arguments)
    return Installation(environment, initial_versions)


def create_empty_example_models(models_directory):
    for workflow_path in (ROOT / "example_workflows").glob("*.json"):
        for node in json.loads(workflow_path.read_bytes())["nodes"]:
            for file in node["properties"].get("models", []):
                (models_directory / file["directory"]).mkdir(exist_ok=True)
                (models_directory / file["directory"] / file["name"]).touch()


@pytest.fixture(scope="session")
def installed_server(packed_repository, installation, tmp_path_factory):
    """A server with node.zip extracted as ComfyUI-Manager does it, and empty files for the examples' models."""
    host_directory = installs.create_clean_host(tmp_path_factory.mktemp("archive") / "ComfyUI")
    with zipfile.ZipFile(packed_repository / "node.zip") as archive:
        archive.extractall(host_directory / "custom_nodes/comfyui-safeguard")
    create_empty_example_models(host_directory / "models")
    with comfyui.start_standalone_server(host_directory, installation.environment.python_path) as client:
        yield client


@pytest.fixture(scope="module")
def shared_editor(installed_server):
    with browser.open_editor(installed_server, 1920, 1080) as module_editor:
        yield module_editor


@pytest.fixture
def editor(shared_editor):
    """The test module's editor, without the toasts and errors of earlier tests."""
    shared_editor.close_toasts()
    shared_editor.errors.clear()
    return shared_editor


@pytest.fixture
def set_appearance(editor):
    """A function that selects the node renderer and the color palette until the end of the test."""

    def apply_settings(use_vue_nodes, palette):
        editor.set_setting("Comfy.VueNodes.Enabled", use_vue_nodes)
        editor.set_setting("Comfy.ColorPalette", palette)

    yield apply_settings
    apply_settings(False, "dark")


@pytest.fixture
def temporary_directory(tmp_path):
    """ComfyUI's input directory. All directories that the pack writes to are redirected inside it, and are empty."""
    from safeguard.dev.directories import redirect_directories

    with redirect_directories(tmp_path):
        yield tmp_path
