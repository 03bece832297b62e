"""Drives ComfyUI's editor in headless Chromium."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import ConsoleMessage, Page, Playwright, sync_playwright

from .client import Client, Graph

Workflow = dict[str, Any]

_START_TIMEOUT_MS = 120_000
_ACTION_TIMEOUT_MS = 15_000
_EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
_EDITOR_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Workflow.Persist": False,
    "Comfy.Appearance.DisableAnimations": True,
}
_RUN_WORKFLOW_SCRIPT = """async () => {
    const finalEventTypes = ["execution_success", "execution_error", "execution_interrupted"];
    const finalEvent = new Promise((resolve) => {
        finalEventTypes.forEach((type) => app.api.addEventListener(type, resolve, {once: true}));
    });
    if (!(await app.queuePrompt(0))) return {refused: JSON.stringify(app.lastNodeErrors)};
    return (await finalEvent).detail;
}"""
_REPLACE_WORKFLOW_SCRIPT = """async (workflowJson) => {
    const activeWorkflow = app.extensionManager.workflow.activeWorkflow;
    await app.loadGraphData(JSON.parse(workflowJson), true, false, activeWorkflow, {skipAssetScans: true});
}"""


class Editor:
    """One page of the editor. Workflows are passed as JSON text, which is much faster than Playwright's encoding."""

    def __init__(self, page: Page) -> None:
        self.page = page
        self.errors: list[str] = []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", self._record_console_error)

    def _record_console_error(self, message: ConsoleMessage) -> None:
        if message.type == "error":
            self.errors.append(f"{message.text} {message.location['url']}")

    def open_workflow(self, workflow: Workflow) -> None:
        script = "async (workflowJson) => { await app.loadGraphData(JSON.parse(workflowJson)) }"
        self.page.evaluate(script, json.dumps(workflow))

    def replace_workflow(self, workflow: Workflow) -> None:
        """Load `workflow` into the active tab. Hundreds of open tabs would slow the page down."""
        self.page.evaluate(_REPLACE_WORKFLOW_SCRIPT, json.dumps(workflow))

    def open_api_graph(self, graph: Graph) -> None:
        self.page.evaluate("async (graph) => { await app.loadApiJson(graph, 'graph') }", graph)

    def execute_command(self, name: str) -> None:
        self.page.evaluate("async (name) => { await app.extensionManager.command.execute(name) }", name)

    def set_setting(self, name: str, value: Any) -> None:
        self.page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])

    def close_toasts(self) -> None:
        self.page.evaluate("document.querySelectorAll('.p-toast-close-button').forEach((button) => button.click())")

    def serialize_workflow(self) -> Workflow:
        """Return the active workflow in the format that the editor saves."""
        return json.loads(self.page.evaluate("JSON.stringify(app.rootGraph.serialize())"))

    def export_graph(self) -> Graph:
        """Return the active workflow in API format."""
        return json.loads(self.page.evaluate("app.graphToPrompt().then((prompt) => JSON.stringify(prompt.output))"))

    def run_workflow(self) -> dict[str, Any]:
        """Queue the active workflow, and return the final execution event, or `{"refused": errors}` if rejected."""
        return self.page.evaluate(_RUN_WORKFLOW_SCRIPT)


def _find_or_install_chromium(playwright: Playwright) -> str:
    """Return the path of the system's Chromium, or of Playwright's, which is downloaded if it is missing."""
    for name in _EXECUTABLE_NAMES:
        if executable_path := shutil.which(name):
            return executable_path
    if not Path(playwright.chromium.executable_path).exists():
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    return playwright.chromium.executable_path


@contextmanager
def open_editor(server: Client, width: int = 1600, height: int = 900) -> Iterator[Editor]:
    """Open the editor of `server` in a viewport of `width` by `height` pixels. Requests to other hosts get a 204."""
    server.session.post(server.url + "/settings", json=_EDITOR_SETTINGS, timeout=60).raise_for_status()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=_find_or_install_chromium(playwright), args=_OFFLINE_FLAGS)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(_ACTION_TIMEOUT_MS)
        page.route(re.compile(f"^(?!{re.escape(server.url)})"), lambda route: route.fulfill(status=204))
        page_editor = Editor(page)
        page.goto(server.url, timeout=_START_TIMEOUT_MS)
        page.wait_for_function("window.app?.extensionManager?.workflow.activeWorkflow", timeout=_START_TIMEOUT_MS)
        yield page_editor
