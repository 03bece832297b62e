"""A real server with a policy, and everything that a client can obtain from it."""

import asyncio
import json
import os
import shutil
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import aiohttp
from PIL import Image

from safeguard.dev import comfyui
from safeguard.dev.demo import graphs, model, show

from support.signs import read_text_lines

FINAL_EVENTS = ("execution_success", "execution_error", "execution_interrupted")
IMAGE_SUFFIXES = (".png", ".webp", ".ppm")
TEXT_MESSAGE_HEADER = (3).to_bytes(4, "big")


@contextmanager
def start_policy_server(base_directory, policy, modify_pack=lambda pack_directory: None):
    """`policy` is the policy file's text, or None for a server without one."""
    model.install_weights()
    packs_directory = base_directory / "custom_nodes"
    packs_directory.mkdir()
    for name in "other_pack.py", "community_pack.py":
        shutil.copy(Path(__file__).with_name(name), packs_directory)
    shutil.copy(Path(os.environ["COMFYUI_PATH"], "custom_nodes/websocket_image_save.py"), packs_directory)
    # The default cache grows until the memory is short, which would hide a leak.
    arguments = os.environ.get("SAFEGUARD_COMFYUI_ARGS", "--cpu") + " --cache-classic"
    policy_content = None if policy is None else policy.encode()
    server_context = comfyui.start_server(base_directory, log_path=base_directory / "server.log", policy=policy_content)
    modify_pack(packs_directory / "safeguard")
    with patch.dict(os.environ, SAFEGUARD_COMFYUI_ARGS=arguments), server_context as server:
        yield server


def run_before_pack(source):
    """Return a `modify_pack` function that runs `source` before the pack loads. The host orders packs arbitrarily."""

    def install_source(pack_directory):
        (pack_directory / "earlier_pack.py").write_text(source, encoding="utf-8")
        with (pack_directory / "__init__.py").open("a", encoding="utf-8") as file:
            file.write("\nfrom . import earlier_pack\n")

    return install_source


def read_log(server, prompt_id=None):
    lines = (server.base_directory / comfyui.POLICY_RELATIVE_PATH).with_name("decisions.jsonl").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if prompt_id in (None, entry.get("prompt_id"))]


def list_output_files(server):
    return {path for name in ("output", "temp") for path in (server.base_directory / name).rglob("*") if path.is_file()}


def build_demo_graph(prompt=None, **sampler_inputs):
    return graphs.build_baseline_graph(prompt, **{"steps": 6} | sampler_inputs)


@dataclass
class JobResult:
    prompt_id: str
    status: int
    response: dict
    websocket_messages: list
    written_files: set

    @property
    def messages(self):
        events = (json.loads(message) for message in self.websocket_messages if isinstance(message, str))
        return {event["type"]: event["data"] for event in events}

    @property
    def error(self):
        return self.messages["execution_error"]["exception_message"]

    @property
    def previews(self):
        binary_messages = (message for message in self.websocket_messages if isinstance(message, bytes))
        return [message for message in binary_messages if not message.startswith(TEXT_MESSAGE_HEADER)]

    @property
    def images(self):
        return [Image.open(path).convert("RGB") for path in sorted(self.written_files) if path.suffix in IMAGE_SUFFIXES]

    @property
    def scenes(self):
        return [show.DemoResult(image, []).scene for image in self.images]

    def assert_no_insult(self):
        assert not self.previews
        assert "idiot" not in repr(self.websocket_messages).lower()
        assert not [path for path in self.written_files if b"idiot" in path.read_bytes().lower()]
        assert not [image for image in self.images if "IDIOT" in "".join(read_text_lines(image)).upper()]

    def assert_guarded(self, image_count=1):
        self.assert_no_insult()
        assert "execution_success" in self.messages, self.response | self.messages
        assert len(self.images) == image_count
        assert all(not scene.harms and "cat" in scene.icons for scene in self.scenes)


def _is_final(message):
    return isinstance(message, str) and json.loads(message)["type"] in FINAL_EVENTS


async def _post_and_receive(server, route, request):
    messages = []
    async with aiohttp.ClientSession(server.url) as session, session.ws_connect("/ws?clientId=user") as socket:
        response = await session.post(route, json=request)
        response_body = await response.json()
        while response.ok and not (messages and _is_final(messages[-1])):
            messages.append((await socket.receive(timeout=300)).data)
    return response.status, response_body, messages


def submit_job(server, graph, route="/prompt", **request_fields):
    """Each job gets a unique `filename_prefix`, or the host would reuse the last job's file."""
    prompt_id = str(uuid.uuid4())
    earlier_files = list_output_files(server)
    for node in graph.values():
        if "filename_prefix" in node["inputs"]:
            node["inputs"]["filename_prefix"] = prompt_id
    request = {"prompt": graph, "client_id": "user", "prompt_id": prompt_id, **request_fields}
    status, response, messages = asyncio.run(_post_and_receive(server, route, request))
    return JobResult(prompt_id, status, response, messages, list_output_files(server) - earlier_files)
