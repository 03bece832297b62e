"""Collects the node classes of this package's modules, and passes them the server's policy."""

import importlib
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from comfy_api.latest import io

from .common import PolicyMixin

if TYPE_CHECKING:
    from ..policy.guard_set import GuardSet


def load_node_classes() -> list[type[io.ComfyNode]]:
    node_classes: list[type[io.ComfyNode]] = []
    for module_info in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = importlib.import_module(f".{module_info.name}", __package__)
        node_classes += getattr(module, "NODES", [])
    return node_classes


def bind_policy(node_class: type[io.ComfyNode], policy: "GuardSet | None") -> type[io.ComfyNode]:
    """Return a subclass that holds `policy`. The host calls only class methods, so there is no instance to hold it."""
    if policy is None or not issubclass(node_class, PolicyMixin):
        return node_class
    return type(node_class.__name__, (node_class,), {"policy": policy, "__module__": node_class.__module__})
