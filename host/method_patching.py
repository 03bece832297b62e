"""Temporarily wraps methods of module instances."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Function = Callable[..., Any]


def _create_wrapped_method(module: nn.Module, method_name: str, wrapper: Function) -> Function:
    """Use closures only: torch.compile guards on the identity of partials and bound methods, and would recompile."""
    instance_method = vars(module).get(method_name)
    class_method = getattr(type(module), method_name)

    def call_original(*args: Any, **kwargs: Any) -> Any:
        return instance_method(*args, **kwargs) if instance_method else class_method(module, *args, **kwargs)

    return lambda *args, **kwargs: wrapper(call_original, *args, **kwargs)


@contextmanager
def wrap_methods(method_name: str, wrappers: dict[nn.Module, Function]) -> Iterator[None]:
    """Route the method of each module through its wrapper, which receives the original method as its first argument.

    A compiled model detects this change, whereas it would ignore a new forward hook.
    """
    instance_methods = {module: vars(module).get(method_name) for module in wrappers}
    try:
        for module, wrapper in wrappers.items():
            setattr(module, method_name, _create_wrapped_method(module, method_name, wrapper))
        yield
    finally:
        for module, instance_method in instance_methods.items():
            vars(module).pop(method_name, None)
            if instance_method is not None:
                setattr(module, method_name, instance_method)
