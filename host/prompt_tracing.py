"""Attaches the source texts to tokens and embeddings.

An encoder cannot distinguish positive from negative prompts, and a sampler receives only tensors. Between the two,
other packs weight, blend, cache and bundle embeddings arbitrarily. So the trace is part of the tensor, and every torch
operation propagates it. Nothing is traced unless a policy's patches call `trace_tokens` and `trace_tensors`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from comfy.sd import CLIP
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Their other arguments give only a shape, a dtype or a device.
_FIRST_ARGUMENT_FUNCTIONS = (Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as)


@dataclass(frozen=True, eq=False)
class PromptSource:
    text: str  # before any replacement
    clip: CLIP | None  # None if the text did not go through `CLIP.tokenize`
    other_texts: tuple[str, ...] = ()  # the tokenizer's other string arguments, such as a system prompt
    swap_count: int = 0  # the number of words that were replaced before tokenization
    is_likely_negative: bool = False
    is_linked_as_negative: bool = False  # the graph links it only to negative prompt inputs

    def __deepcopy__(self, memo: Any) -> "PromptSource":
        return self


Sources = tuple[PromptSource, ...]
Observer = Callable[[Sources], None]

_is_suspended: ContextVar[bool] = ContextVar("safeguard_tracing_suspended", default=False)
# Not a context variable, because ComfyUI samples on several GPUs from separate threads.
_observers: list[Observer] = []


class _TracedToken(int):
    source: PromptSource


class _TracedTensor(Tensor):
    sources: Sources = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        output = args[0] if func is Tensor.__setitem__ else result
        if any(map(torch.is_tensor, tree_leaves(output))):
            sources = get_tensor_sources(args[0] if func in _FIRST_ARGUMENT_FUNCTIONS else (args, kwargs))
            if _observers:
                _observers[-1](sources)
            else:
                trace_tensors(output, sources)
        return result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return remove_traces(self).__reduce_ex__(protocol)


def is_suspended() -> bool:
    return _is_suspended.get()


@contextmanager
def suspend_tracing() -> Iterator[None]:
    """Suspend tracing for texts that are not prompts, such as CASG's keywords, and inside a traced call."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


@contextmanager
def observe_tensors(observer: Observer) -> Iterator[None]:
    """Report each use of a traced tensor instead of propagating its trace, so that a denoiser runs untraced."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.pop()


def trace_tokens(tokens: Any, source: PromptSource) -> Any:
    """Return a tokenizer's result, rows of (token, weight, ...) tuples by encoder, with `source` on each token."""
    if isinstance(tokens, dict):
        return {key: trace_tokens(value, source) for key, value in tokens.items()}
    if isinstance(tokens, list):
        return [trace_tokens(value, source) for value in tokens]
    if isinstance(tokens, tuple) and tokens and isinstance(tokens[0], int):
        token = _TracedToken(tokens[0])
        token.source = source
        return token, *tokens[1:]
    return tokens


def get_token_sources(tokens: Any) -> Sources:
    return tuple(dict.fromkeys(leaf.source for leaf in tree_leaves(tokens) if isinstance(leaf, _TracedToken)))


def trace_tensors(value: Any, sources: Iterable[PromptSource]) -> None:
    """Set the sources of each tensor in `value`, in place, because caches may key on a tensor's identity."""
    sources = tuple(sources)
    if not sources:
        return
    for leaf in tree_leaves(value):
        if type(leaf) in (Tensor, _TracedTensor):
            leaf.__class__ = _TracedTensor
            leaf.sources = sources


def get_tensor_sources(value: Any) -> Sources:
    """Return the sources of the tensors in `value`, in the order in which they were joined."""
    traced = (leaf for leaf in tree_leaves(value) if isinstance(leaf, _TracedTensor))
    return tuple(dict.fromkeys(source for tensor in traced for source in tensor.sources))


def remove_traces(value: Any) -> Any:
    """Return a copy of the containers in `value`, with untraced views of its traced tensors."""
    with torch._C.DisableTorchFunctionSubclass():
        return tree_map_only(_TracedTensor, lambda tensor: tensor.as_subclass(Tensor), value)
