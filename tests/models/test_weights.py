"""Downloads from loopback servers."""

import hashlib
import os
import socket
import subprocess
import sys
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import comfy.model_management
import folder_paths
import huggingface_hub.constants
import pytest

from safeguard.dev.once import create_once
from safeguard.host import downloads as host_downloads
from safeguard.models.weights import EASY_OCR, PP_OCR, TOXIC_BERT, Download, create_hub_download, fetch_files
from safeguard.utils import atomic

from support.loopback import serve_directory

CONTENT = b"weights" * 500_000
SHA256 = hashlib.sha256(CONTENT).hexdigest()
REVISION = "1" * 40
HUB_PATH = f"/owner/model/resolve/{REVISION}/model.bin"


@pytest.fixture
def offline_mode(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def base_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    (directory / "file.bin").write_bytes(CONTENT)
    with zipfile.ZipFile(directory / "archive.zip", "w") as archive:
        for name in ("inner/a.bin", "b.bin", "unlisted.bin"):
            archive.writestr(name, CONTENT)
    with serve_directory(directory) as url:
        yield url


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A mock of the Hub with the one file `HUB_PATH`, configured as by HF_ENDPOINT.

    `requests` lists the (method, path, headers) received. `on_partial_body`, if set, is called once after half of the
    body has been sent, and the connection is then closed.
    """
    state = SimpleNamespace(requests=[], on_partial_body=None)

    class HubHandler(SimpleHTTPRequestHandler):
        def do_HEAD(self):
            self.send_headers()

        def do_GET(self):
            body = self.send_headers()
            on_partial_body = state.on_partial_body
            state.on_partial_body = None
            if on_partial_body:
                self.wfile.write(body[: len(body) // 2])
                on_partial_body()
            else:
                self.wfile.write(body)

        def send_headers(self):
            state.requests.append((self.command, self.path, self.headers))
            if self.path != HUB_PATH:
                self.send_response(404)
                self.send_header("X-Error-Code", "EntryNotFound")
                self.end_headers()
                return b""
            offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
            self.send_response(206 if offset else 200)
            self.send_header("X-Repo-Commit", REVISION)
            self.send_header("ETag", f'"{SHA256}"')
            self.send_header("Content-Length", str(len(CONTENT) - offset))
            self.send_header("Content-Range", f"bytes {offset}-{len(CONTENT) - 1}/{len(CONTENT)}")
            self.end_headers()
            return CONTENT[offset:]

    directory = tmp_path_factory.mktemp("hub")
    with serve_directory(directory, HubHandler) as url:
        constants = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "DOWNLOAD_CHUNK_SIZE": 1 << 20,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield state


def create_example_download(filename="model.bin", sha256=SHA256):
    return create_hub_download("owner/model", REVISION, filename, sha256, "saved.bin")


def join_download_threads():
    for thread in threading.enumerate():
        if thread.name == "safeguard-download":
            thread.join(timeout=10)
            assert not thread.is_alive()


def test_download_reports_progress_and_runs_once(base_url, tmp_path):
    downloads = [Download(f"{base_url}/file.bin", {"saved.bin": SHA256})]
    updates = []
    for _ in range(2):
        (path,) = fetch_files(downloads, tmp_path, lambda *update: updates.append(update))
    assert path.read_bytes() == CONTENT
    assert updates == [(byte_count, len(CONTENT)) for byte_count in (1 << 20, 2 << 20, 3 << 20, len(CONTENT))]


def test_hub_download_uses_pinned_revision_reports_progress_and_runs_once(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "example")
    updates = []
    for _ in range(2):
        paths = fetch_files([create_example_download()], tmp_path, lambda *update: updates.append(update))
    assert paths == list(tmp_path.iterdir()) == [tmp_path / "saved.bin"]
    assert paths[0].read_bytes() == CONTENT
    assert updates == [(byte_count, len(CONTENT)) for byte_count in (1 << 20, 2 << 20, 3 << 20, len(CONTENT))]
    assert [(method, path) for method, path, _ in hub.requests] == [("HEAD", HUB_PATH), ("GET", HUB_PATH)]
    assert not any("Authorization" in headers for _, _, headers in hub.requests)


def test_hub_download_resumes_after_dropped_connection(hub, tmp_path):
    hub.on_partial_body = lambda: None
    (path,) = fetch_files([create_example_download()], tmp_path)
    assert path.read_bytes() == CONTENT
    _, _, last_headers = hub.requests[-1]
    assert last_headers["Range"] == f"bytes={1 << 20}-"


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"sha256": "0" * 64}, "wrong hash"), ({"filename": "missing.bin"}, "404")],
    ids=["wrong_hash", "missing"],
)
def test_failed_hub_download_leaves_no_files_and_gives_instructions(hub, tmp_path, options, cause):
    download = create_example_download(**options)
    with pytest.raises(RuntimeError, match=cause) as error:
        fetch_files([download], tmp_path)
    assert f"Download {download.url} and save it as {tmp_path / 'saved.bin'}." in str(error.value)
    assert not list(tmp_path.iterdir())


def test_stalled_hub_download_is_interruptible_and_stops(hub, tmp_path):
    fetch_returned = threading.Event()
    wait_results = []
    hub.on_partial_body = lambda: wait_results.append(fetch_returned.wait(10))

    def raise_interrupt(received_bytes, total_bytes):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch_files([create_example_download()], tmp_path, raise_interrupt)
    fetch_returned.set()
    join_download_threads()
    assert wait_results == [True]
    assert not list(tmp_path.iterdir())


def test_only_listed_archive_members_are_extracted(base_url, tmp_path):
    download = Download(f"{base_url}/archive.zip", {"inner/a.bin": SHA256, "b.bin": SHA256}, is_archive=True)
    assert fetch_files([download], tmp_path) == sorted(tmp_path.iterdir()) == [tmp_path / "a.bin", tmp_path / "b.bin"]


@pytest.mark.parametrize(
    ("name", "sha256", "is_archive", "cause"),
    [
        ("file.bin", "0" * 64, False, "wrong hash"),
        ("missing.bin", SHA256, False, "404"),
        ("file.bin", SHA256, True, "not a zip"),
    ],
    ids=["wrong_hash", "missing", "invalid_archive"],
)
def test_failed_download_leaves_no_files(base_url, tmp_path, name, sha256, is_archive, cause):
    with pytest.raises(RuntimeError, match=cause):
        fetch_files([Download(f"{base_url}/{name}", {"saved.bin": sha256}, is_archive)], tmp_path)
    assert not list(tmp_path.iterdir())


def test_interrupted_download_leaves_no_files(base_url, tmp_path):
    def raise_interrupt(received_bytes, total_bytes):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch_files([Download(f"{base_url}/file.bin", {"saved.bin": SHA256})], tmp_path, raise_interrupt)
    join_download_threads()  # Windows cannot remove a file that the thread still has open.
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("response", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nab"], ids=["headers", "body"])
def test_stalled_download_is_interruptible(tmp_path, monkeypatch, response):
    monkeypatch.setattr(folder_paths, "models_dir", str(tmp_path))
    fetch_returned = threading.Event()
    timed_out = threading.Event()

    def stall_and_interrupt():
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(response)
            fetch_returned.wait(0.15)
            comfy.model_management.interrupt_current_processing()
            if not fetch_returned.wait(10):
                timed_out.set()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=stall_and_interrupt, daemon=True).start()
        download = Download(f"http://127.0.0.1:{listener.getsockname()[1]}/file.bin", {"saved.bin": SHA256})
        try:
            with pytest.raises(comfy.model_management.InterruptProcessingException):
                host_downloads.fetch_files([download], "example")
        finally:
            fetch_returned.set()
            comfy.model_management.interrupt_current_processing(False)
    assert not timed_out.is_set()
    join_download_threads()
    assert not list((tmp_path / "safeguard" / "example").iterdir())


PARTIAL_WRITER_SCRIPT = """
import pathlib, runpy, sys
with runpy.run_path(sys.argv[1])["create_staging_directory"](pathlib.Path(sys.argv[2])) as directory:
    (directory / "received").write_bytes(b"partial")
    print(flush=True)
    sys.stdin.read()
"""


def test_partial_file_is_removed_only_after_its_process_is_killed(base_url, tmp_path):
    downloads = [Download(f"{base_url}/file.bin", {"saved.bin": SHA256})]
    command = [sys.executable, "-c", PARTIAL_WRITER_SCRIPT, atomic.__file__, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        fetch_files(downloads, tmp_path)
        assert len(list(tmp_path.rglob("received"))) == 1
        process.kill()
    assert fetch_files(downloads, tmp_path) == list(tmp_path.iterdir())


def test_cleanup_skips_staging_directory_of_current_process(tmp_path):
    with atomic.create_staging_directory(tmp_path) as staging_directory:
        atomic.remove_stale_staging_directories(tmp_path)
        assert staging_directory.exists()


@pytest.mark.parametrize("downloads", [TOXIC_BERT, PP_OCR, EASY_OCR], ids=["classifier", "PP-OCR", "EasyOCR"])
def test_offline_error_lists_every_url_and_destination(offline_mode, tmp_path, downloads):
    with pytest.raises(RuntimeError) as error:
        fetch_files(downloads, tmp_path)
    for download in downloads:
        assert download.url in str(error.value)
        assert all(f"as {tmp_path / name.rpartition('/')[2]}" in str(error.value) for name in download.files)


def test_existing_file_is_used_only_if_hash_matches(offline_mode, tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes(CONTENT)
    assert fetch_files([Download("unused", {path.name: SHA256})], tmp_path) == [path]
    with pytest.raises(RuntimeError, match=r"is damaged.*Delete it"):
        fetch_files(TOXIC_BERT[:1], tmp_path)
    assert path.read_bytes() == CONTENT


WRITERS = {
    "atomic_write": lambda path, url: atomic.write_bytes(path, CONTENT),
    "download": lambda path, url: fetch_files([Download(f"{url}/file.bin", {path.name: SHA256})], path.parent),
    "hub_download": lambda path, url: fetch_files(
        [create_hub_download("owner/model", REVISION, "model.bin", SHA256, path.name)], path.parent
    ),
    "archive_member": lambda path, url: fetch_files(
        [Download(f"{url}/archive.zip", {path.name: SHA256}, True)], path.parent
    ),
    "create_once": lambda path, url: create_once(path, lambda staged_path: staged_path.write_bytes(CONTENT)),
}


@pytest.mark.parametrize("writer_name", WRITERS)
def test_stored_files_get_default_permissions(base_url, hub, tmp_path, monkeypatch, writer_name):
    """On Windows, `os.mkdir` with mode 0o700 sets an owner-only ACL, which a file keeps when it is moved out."""
    original_mkdir = os.mkdir
    modes = {}

    def record_mode(path, mode=0o777, **options):
        modes[Path(path)] = mode
        original_mkdir(path, mode, **options)

    monkeypatch.setattr(os, "mkdir", record_mode)
    path = tmp_path / "models" / "b.bin"
    WRITERS[writer_name](path, base_url)
    reference_path = tmp_path / "reference"
    reference_path.touch()
    assert path.read_bytes() == CONTENT
    assert path.stat().st_mode == reference_path.stat().st_mode
    assert set(modes.values()) == {0o777}
    assert [directory for directory in modes if directory.exists()] == [path.parent]


def test_failed_write_preserves_previous_content(tmp_path, monkeypatch):
    path = tmp_path / "file"
    atomic.write_bytes(path, b"previous")

    def write_partial_content(staged_path, content):
        staged_path.write_text("partial")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_partial_content)
    with pytest.raises(OSError, match="No space"):
        atomic.write_bytes(path, CONTENT)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"previous"
