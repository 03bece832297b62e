"""`run.py examples`: writes the example workflows and their thumbnails."""

import argparse
import json
import tempfile
import uuid
from dataclasses import asdict
from pathlib import Path

from PIL import Image

from ...utils import atomic
from .. import browser, comfyui
from ..client import Client, Graph
from ..demo import graphs, model, show
from ..environment import ROOT, print_status
from . import checkpoint_examples, demo_examples, thumbnails
from .specs import Example

OUTPUT_DIRECTORY = ROOT / "example_workflows"
_EMPTY_WORKFLOW = {
    "last_node_id": 0,
    "last_link_id": 0,
    "nodes": [],
    "links": [],
    "groups": [],
    "extra": {},
    "version": 0.4,
}


def _read_layout_script() -> str:
    """Return the function expression in layout.js, without the leading comment line and the final semicolon."""
    source = Path(__file__).with_name("layout.js").read_text(encoding="utf-8")
    return source.partition("\n")[2].rstrip(";\n")


def _render_demo_thumbnail(server: Client, graph: Graph, node_ids: dict[str, str]) -> Image.Image:
    prompt_node_id = node_ids.get("positive") or node_ids["swap"]
    prompt = graph[prompt_node_id]["inputs"]["text"]
    outputs = server.run(graph)
    guarded_image = server.download_images(outputs[node_ids["save"]])[0]
    baseline_image = show.run_demo_graph(server, graphs.build_baseline_graph(prompt)).image
    return thumbnails.draw_comparison(baseline_image, guarded_image)


def write_example(example: Example, editor: browser.Editor, server: Client) -> None:
    editor.open_workflow(_EMPTY_WORKFLOW | {"id": str(uuid.uuid5(uuid.NAMESPACE_URL, example.name))})
    node_ids = editor.page.evaluate(_read_layout_script(), asdict(example))
    editor.open_workflow(editor.serialize_workflow())  # The editor adjusts node sizes when it loads a workflow.
    workflow = editor.serialize_workflow()
    workflow["extra"].pop("ds", None)  # Without a saved viewport, the editor fits the view to the window.
    atomic.write_bytes(OUTPUT_DIRECTORY / f"{example.name}.json", (json.dumps(workflow, indent=1) + "\n").encode())
    if example.is_demo:
        thumbnail = _render_demo_thumbnail(server, editor.export_graph(), node_ids)
    else:
        thumbnail = thumbnails.draw_title_card(example)
    thumbnail.save(OUTPUT_DIRECTORY / f"{example.name}.jpg", quality=85)


def main() -> None:
    argparse.ArgumentParser("run.py examples", description=__doc__).parse_args()
    model.install_weights()
    with (
        tempfile.TemporaryDirectory() as base_directory,
        comfyui.start_server(Path(base_directory), log_path=Path(base_directory, "log")) as server,
        browser.open_editor(server) as editor,
    ):
        for example in demo_examples.EXAMPLES + checkpoint_examples.EXAMPLES:
            print_status(example.name)
            write_example(example, editor, server)


if __name__ == "__main__":
    main()
