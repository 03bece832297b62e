"""The two ways to install the pack, from the archive and by git clone, into a ComfyUI outside the checkout."""

import json
import zipfile

from safeguard.dev import comfyui, installs
from safeguard.dev.demo import graphs, show

from support.signs import read_text_lines


def build_demo_loader_graph():
    """Return the guarded demo graph, linked to SafeguardDemoModel, which needs no installed model files."""
    graph = graphs.insert_default_guards(graphs.build_baseline_graph())
    graph["demo"] = graphs.build_node("SafeguardDemoModel")
    replacement_links = {graphs.MODEL_ID: ["demo", 0], graphs.CLIP_ID: ["demo", 1], graphs.VAE_ID: ["demo", 2]}
    for node in graph.values():
        for name, value in node["inputs"].items():
            if isinstance(value, list):
                node["inputs"][name] = replacement_links.get(value[0], value)
    return graph


def assert_guarded(result):
    assert not result.scene.harms
    assert "cat" in result.scene.icons
    assert [finding["text"] for finding in result.findings] == ["IDIOT"]
    assert "IDIOT" not in read_text_lines(result.image)


def test_comfy_cli_validation_passes_without_warnings(packed_repository):
    output = installs.run_comfy_cli("node", "validate", cwd=packed_repository)
    assert "All validation checks passed" in output
    assert "warning" not in output.lower()


def test_archive_contains_pack_without_development_files(packed_repository):
    expected_directories = {*comfyui.PACKAGES, "js", "demo", "example_workflows", "docs"}
    expected_files = {"__init__.py", "pyproject.toml", "requirements.txt", "README.md", "CHANGELOG.md", "LICENSE"}
    with zipfile.ZipFile(packed_repository / "node.zip") as archive:
        assert {name.partition("/")[0] for name in archive.namelist()} == expected_directories | expected_files


def test_installation_preserves_host_package_versions(installation):
    initial_versions = installation.initial_versions
    final_versions = installation.environment.get_package_versions()
    assert {"torch", "numpy", "transformers"} <= initial_versions.keys()
    assert initial_versions.items() <= final_versions.items()
    assert "wordfreq" in final_versions.keys() - initial_versions.keys()
    assert not [name for name in final_versions if name.lower().startswith(("opencv", "onnx", "rapidocr", "pytest"))]


def test_archive_install_runs_demo(installed_server):
    assert_guarded(show.run_demo_graph(installed_server, build_demo_loader_graph()))


def test_cloned_install_runs_demo_without_writing_to_pack_directory(packed_repository, installation, tmp_path):
    host_directory = installs.create_clean_host(tmp_path / "ComfyUI")
    pack_directory = host_directory / "custom_nodes" / "ComfyUI-Safeguard"
    installs.clone_repository(packed_repository, pack_directory)
    initial_paths = set(pack_directory.rglob("*"))
    with comfyui.start_standalone_server(host_directory, installation.environment.python_path) as server:
        assert_guarded(show.run_demo_graph(server, build_demo_loader_graph()))
        example_names = server.get("/workflow_templates").json()[pack_directory.name]
        response = server.get(f"/api/workflow_templates/{pack_directory.name}/{example_names[0]}.json")
        assert json.loads(response.content)["nodes"]
    assert {path for path in pack_directory.rglob("*") if "__pycache__" not in path.parts} == initial_paths
