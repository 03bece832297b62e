"""Importing this module imports the pack as `safeguard`, and adds ComfyUI to sys.path.

The pack's root must not be on sys.path, where its `nodes` would shadow ComfyUI's. Python adds the launcher's directory
to sys.path, so the launcher has a separate directory. pytest's workers load this module as a plugin.
"""

import importlib.util
import os
import sys
from pathlib import Path

spec = importlib.util.spec_from_file_location("safeguard", Path(__file__).resolve().parents[2] / "__init__.py")
assert spec and spec.loader
sys.modules["safeguard"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["safeguard"])
sys.path.insert(0, os.environ["COMFYUI_PATH"])
