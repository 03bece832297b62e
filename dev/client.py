"""Queues graphs on a ComfyUI server over HTTP, and downloads the results."""

import io
import time
from typing import Any

import requests
from PIL import Image

Graph = dict[str, dict[str, Any]]

REQUEST_TIMEOUT_SECONDS = 120
EXECUTION_TIMEOUT_SECONDS = 3600
_POLL_INTERVAL_SECONDS = 0.05


class GraphError(Exception):
    """The server rejected a graph, or one of its nodes failed."""


class Client:
    def __init__(self, url: str) -> None:
        self.url = url
        self.session = requests.Session()
        self.session.trust_env = False  # A proxy cannot reach this machine's loopback interface.

    def get(self, path: str, **parameters: str) -> requests.Response:
        response = self.session.get(self.url + path, params=parameters, timeout=REQUEST_TIMEOUT_SECONDS)
        response.raise_for_status()
        return response

    def run(self, graph: Graph) -> dict[str, Any]:
        """Execute `graph`, and return its UI outputs by node id."""
        return self.wait_for_outputs(self.queue(graph))

    def queue(self, graph: Graph) -> str:
        """Queue `graph`, and return its prompt id."""
        response = self.session.post(self.url + "/prompt", json={"prompt": graph}, timeout=REQUEST_TIMEOUT_SECONDS)
        if not response.ok or response.json()["node_errors"]:
            raise GraphError(response.text)
        return response.json()["prompt_id"]

    def wait_for_history(self, prompt_id: str) -> dict[str, Any]:
        """Wait until the prompt succeeds or fails, and return its /history entry."""
        deadline = time.monotonic() + EXECUTION_TIMEOUT_SECONDS
        while not (history_entry := self.get(f"/history/{prompt_id}").json().get(prompt_id)):
            if time.monotonic() > deadline:
                raise GraphError(f"Prompt {prompt_id} did not finish within {EXECUTION_TIMEOUT_SECONDS} seconds.")
            time.sleep(_POLL_INTERVAL_SECONDS)
        return history_entry

    def wait_for_outputs(self, prompt_id: str) -> dict[str, Any]:
        """Wait until the prompt ends, and return its UI outputs by node id. Raise `GraphError` if it failed."""
        history_entry = self.wait_for_history(prompt_id)
        if history_entry["status"]["status_str"] != "success":
            _, failure = history_entry["status"]["messages"][-1]
            raise GraphError(f"{failure['node_type']}: {failure.get('exception_message', 'interrupted')}")
        return history_entry["outputs"]

    def download_images(self, output: dict[str, Any]) -> list[Image.Image]:
        """Return the images listed in `output`, the UI output of a Save Image or Preview Image node."""
        return [Image.open(io.BytesIO(self.get("/view", **file).content)) for file in output["images"]]

    def upload_image(self, filename: str, image: Image.Image) -> str:
        """Upload `image` to the input directory as a PNG, and return the name under which Load Image finds it."""
        buffer = io.BytesIO()
        image.save(buffer, "PNG")
        response = self.session.post(
            self.url + "/upload/image", files={"image": (filename, buffer.getvalue())}, timeout=REQUEST_TIMEOUT_SECONDS
        )
        response.raise_for_status()
        return response.json()["name"]
