"""Runs a module with the pack imported as `safeguard` and ComfyUI on sys.path."""

import importlib
import runpy
import signal
import sys

importlib.import_module("as_safeguard")
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # SystemExit lets context managers stop their servers.
del sys.argv[0]
try:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
except importlib.import_module("safeguard.dev.environment").SetupError as error:
    sys.exit(f"Set-up failed: {error}")
except KeyboardInterrupt:
    sys.exit(130)
