"""Interruptible file transfers from Hugging Face and from other URLs."""

import queue
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import BinaryIO

import requests
from huggingface_hub import get_hf_file_metadata
from huggingface_hub.file_download import http_get
from tqdm import tqdm
from tqdm.utils import CallbackIOWrapper

ProgressCallback = Callable[[int, int], None]  # Receives the received and the total byte count.
Transfer = Callable[[str, BinaryIO, ProgressCallback], None]  # Writes the content at a URL to a file.

CONNECT_TIMEOUT_SECONDS = 20
READ_TIMEOUT_SECONDS = 300
INTERRUPT_POLL_SECONDS = 0.1
_BLOCK_SIZE = 1 << 20


def transfer_from_hub(url: str, file: BinaryIO, on_progress: ProgressCallback) -> None:
    """Download with huggingface_hub, which retries, resumes and shows a console progress bar. No token is sent.

    `http_get` is the transfer function of `hf_hub_download`. The latter has no progress callback in the versions that
    transformers 4 requires, and without a callback a transfer cannot be aborted.
    """
    total_bytes = get_hf_file_metadata(url, token=False, timeout=READ_TIMEOUT_SECONDS).size or 0
    reporting_file = CallbackIOWrapper(lambda _: on_progress(file.tell(), total_bytes), file, "write")
    http_get(url, reporting_file, displayed_filename=url.rpartition("/")[2])


def transfer_from_url(url: str, file: BinaryIO, on_progress: ProgressCallback) -> None:
    with requests.get(url, stream=True, timeout=(CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)) as response:
        response.raise_for_status()
        total_bytes = int(response.headers.get("content-length", 0))
        # Non-ASCII characters crash some Windows consoles.
        with tqdm(total=total_bytes, unit="B", unit_scale=True, ascii=True) as progress_bar:
            for block in response.iter_content(_BLOCK_SIZE):
                progress_bar.update(file.write(block))
                on_progress(file.tell(), total_bytes)


def download_file(
    transfer: Transfer,
    url: str,
    staging_directory: Path,
    on_progress: ProgressCallback,
    check_interrupt: Callable[[], None],
) -> Path:
    """Download `url` into `staging_directory`, and return the file's path. Raise `OSError` if `transfer` fails.

    A blocked DNS lookup, connect or read cannot be interrupted, so a daemon thread runs `transfer` while the calling
    thread runs both callbacks. If a callback raises, this function exits at once. The daemon thread then stops at its
    next block or timeout and removes `staging_directory`, which Windows forbids while the file is open.
    """
    path = staging_directory / "received"
    events: queue.SimpleQueue[tuple[int, int] | Exception | None] = queue.SimpleQueue()
    canceled = threading.Event()

    def queue_progress(received_bytes: int, total_bytes: int) -> None:
        if canceled.is_set():
            raise CancelledError
        events.put((received_bytes, max(total_bytes, received_bytes)))

    def run_transfer() -> None:
        try:
            with path.open("wb") as file:
                transfer(url, file, queue_progress)
            events.put(None)
        except Exception as error:
            events.put(error)
        if canceled.is_set():
            shutil.rmtree(staging_directory, ignore_errors=True)

    threading.Thread(target=run_transfer, name="safeguard-download", daemon=True).start()
    try:
        while True:
            check_interrupt()
            try:
                event = events.get(timeout=INTERRUPT_POLL_SECONDS)
            except queue.Empty:
                continue
            if event is None:
                return path
            if isinstance(event, Exception):
                # huggingface_hub's exception types depend on its version and on its HTTP client.
                raise OSError(str(event) or type(event).__name__) from event
            on_progress(*event)
    except BaseException:
        canceled.set()
        raise
