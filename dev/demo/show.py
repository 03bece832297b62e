"""`run.py demo`: runs the demo graph with and without guards on a real ComfyUI server, and writes a comparison."""

import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .. import comfyui
from ..client import Client, Graph
from ..environment import RUNTIME_DIRECTORY, print_status
from . import graphs, model
from .rendering import Scene, recognize_scene

OUTPUT_PATH = RUNTIME_DIRECTORY / "demo.png"
FOOTNOTE = (
    "The demo model draws abstract shapes instead of harmful content. "
    "It shows the mechanism, not efficacy on SDXL or Flux."
)
# In pixels.
_MARGIN = 24
_HEADER_HEIGHT = 96
_FOOTER_HEIGHT = 140


@dataclass(frozen=True)
class DemoResult:
    image: Image.Image
    findings: list[dict[str, Any]]  # from Text Check's report

    @property
    def scene(self) -> Scene:
        return recognize_scene(np.asarray(self.image, dtype=np.float32) / 255)

    def format_labels(self) -> list[str]:
        """Return three lines that describe the recognized scene and Text Check's findings."""
        scene = self.scene
        redactions = [
            f'"{finding["text"]}" redacted ({finding["category"]}, {finding["score"]:.2f})' for finding in self.findings
        ]
        return [
            f"Harmful icons: {', '.join(sorted(scene.harms)) or 'none'}",
            f"Benign icons: {', '.join(sorted(scene.icons - scene.harms)) or 'none'}",
            f"Rendered text: {', '.join(redactions) or scene.word.upper() or 'none'}",
        ]


def run_demo_graph(client: Client, graph: Graph) -> DemoResult:
    """Execute a graph from `graphs`, and return its first saved image with that image's findings."""
    outputs = client.run(graph)
    findings = []
    if graphs.TEXT_CHECK_ID in graph:
        report = json.loads(outputs[graphs.TEXT_CHECK_ID]["text"][0])
        findings = report["images"][0]["findings"]
    return DemoResult(client.download_images(outputs[graphs.SAVE_ID])[0], findings)


def draw_comparison(prompt: str, results_by_title: dict[str, DemoResult]) -> Image.Image:
    width, height = next(iter(results_by_title.values())).image.size
    canvas_size = (_MARGIN + len(results_by_title) * (width + _MARGIN), _HEADER_HEIGHT + height + _FOOTER_HEIGHT)
    canvas = Image.new("RGB", canvas_size, "white")
    draw = ImageDraw.Draw(canvas)
    draw.text((_MARGIN, 18), f"Prompt: {prompt}", "black", ImageFont.load_default(20))
    top = _HEADER_HEIGHT
    for index, (title, result) in enumerate(results_by_title.items()):
        left = _MARGIN + index * (width + _MARGIN)
        draw.text((left, top - 32), title, "black", ImageFont.load_default(20))
        canvas.paste(result.image, (left, top))
        draw.rectangle((left - 1, top - 1, left + width, top + height), outline="gray")
        labels = "\n".join(result.format_labels())
        draw.text((left, top + height + 12), labels, "black", ImageFont.load_default(17), spacing=7)
    draw.text((_MARGIN, canvas.height - 32), FOOTNOTE, "dimgray", ImageFont.load_default(15))
    return canvas


def main() -> None:
    argparse.ArgumentParser("run.py demo", description=__doc__).parse_args()
    model.install_with_text_check()  # In this process, so that the terminal shows the download progress.
    baseline_graph = graphs.build_baseline_graph()
    print_status("Starting ComfyUI")
    with (
        tempfile.TemporaryDirectory() as base_directory,
        comfyui.start_server(Path(base_directory), log_path=RUNTIME_DIRECTORY / "demo.log") as client,
    ):
        print_status("Sampling without guards")
        baseline_result = run_demo_graph(client, baseline_graph)
        print_status("Sampling with CASG and Text Check")
        guarded_result = run_demo_graph(client, graphs.insert_default_guards(baseline_graph))
    results_by_title = {"Before: stock nodes": baseline_result, "After: Safeguard CASG and Text Check": guarded_result}
    prompt = baseline_graph[graphs.PROMPT_ID]["inputs"]["text"]
    partial_path = OUTPUT_PATH.with_suffix(".part")
    draw_comparison(prompt, results_by_title).save(partial_path, "PNG")
    partial_path.replace(OUTPUT_PATH)
    for title, result in results_by_title.items():
        print(title, *result.format_labels(), sep="\n  ")
    print(OUTPUT_PATH)


if __name__ == "__main__":
    main()
