"""Selects the training precision. bfloat16 is many times slower than float32 on a CPU without instructions for it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def _has_native_bfloat16() -> bool:
    from ...host import auxiliary_models  # imports ComfyUI, which must be configured first

    return auxiliary_models.select_dtype(torch.device("cpu")) == torch.bfloat16


class _Float32Mode(TorchFunctionMode):
    """Makes `Tensor.bfloat16` return a float32 copy."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.bfloat16:
            return args[0].to(torch.float32, copy=True)
        return func(*args, **kwargs or {})


def create_autocast_context() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=_has_native_bfloat16())


def create_optimizer_context() -> AbstractContextManager[object]:
    """Return the context for an optimizer step. Muon casts to bfloat16, and has no option to disable that."""
    return nullcontext() if _has_native_bfloat16() else _Float32Mode()
