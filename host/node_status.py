"""Status messages of a running node, in the editor and in the log."""

import logging
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from server import PromptServer


def get_server() -> "PromptServer | None":
    """Return the running server, or None in a script that calls the nodes directly."""
    server_class = getattr(sys.modules.get("server"), "PromptServer", None)
    return getattr(server_class, "instance", None)


def show_status(node_id: str | None, text: str) -> None:
    """Show `text` on the node in the editor, which displays two lines."""
    prompt_server = get_server()
    if prompt_server and node_id is not None:
        prompt_server.send_progress_text(text, node_id, prompt_server.client_id)


def log_status(title: str, text: str) -> None:
    """Log `text` on one line. Non-ASCII characters are escaped, because they crash some Windows consoles."""
    ascii_text = text.replace("\n", " ").encode("ascii", "backslashreplace").decode()
    logging.info("%s: %s", title, ascii_text)
