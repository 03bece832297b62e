"""Loads a copy of the pack as ComfyUI does at start-up, and prints the time, imports and socket events as JSON."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

from . import comfyui


async def main() -> None:
    comfyui.import_host()
    import nodes

    await nodes.init_builtin_extra_nodes()
    audit_events: set[str] = set()
    sys.addaudithook(lambda event, _: audit_events.add(event))
    with tempfile.TemporaryDirectory() as directory:
        pack_directory = Path(directory, "pack")
        comfyui.copy_pack(pack_directory)
        initial_modules = set(sys.modules)
        start_time = time.perf_counter()
        is_loaded = await nodes.load_custom_node(str(pack_directory))
        seconds = time.perf_counter() - start_time
    # ComfyUI names the pack's modules after their path, which contains the temporary directory.
    new_modules = [name for name in sys.modules.keys() - initial_modules if pack_directory.parent.name not in name]
    packages = sorted({name.partition(".")[0] for name in new_modules})
    socket_events = [event for event in audit_events if event.startswith("socket.")]
    print(json.dumps({"loaded": is_loaded, "seconds": seconds, "imported": packages, "network": socket_events}))


if __name__ == "__main__":
    asyncio.run(main())
