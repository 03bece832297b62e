"""HTTP servers on the loopback interface."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

_SHUTDOWN_POLL_SECONDS = 0.01


@contextmanager
def serve_directory(directory, handler_class=SimpleHTTPRequestHandler):
    """Serve the files in `directory`, and yield the base URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler_class, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
