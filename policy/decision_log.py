"""The log of the policy's decisions, as JSON Lines."""

import errno
import json
import shutil
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from comfy_execution.utils import get_executing_context

_MIN_FREE_BYTES = 64 * 1024


class DecisionLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._has_failed = False

    def require_writable(self) -> None:
        """Raise OSError unless a line can be written now."""
        with self.path.open("ab", buffering=0) as file:
            file.write(b"")
        if shutil.disk_usage(self.path).free < _MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, "The log's disk is full. Free some space", str(self.path))
        if self._has_failed:  # as under a quota, which the free space does not show
            self.write_event("resumed")

    def write_event(self, event: str, **fields: Any) -> None:
        """The file is opened for each line, so that it can be rotated."""
        entry = {"time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"), "event": event}
        if context := get_executing_context():
            entry |= {"prompt_id": context.prompt_id, "node": context.node_id}
        try:
            with self.path.open("a", encoding="ascii") as file:
                file.write(json.dumps(entry | fields) + "\n")
        except OSError:
            self._has_failed = True
            raise
        self._has_failed = False
