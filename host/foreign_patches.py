"""Finds other packs' model patches, and calls the denoiser without those that may be caches."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_patcher
import comfy.samplers
from comfy.patcher_extension import WrappersMP
from torch import nn

from .method_patching import wrap_methods

Options = dict[str, Any]

_HOST_DIRECTORY = Path(comfy.samplers.__file__).parents[1]
_FIRST_PARTY_DIRECTORIES = (
    *(_HOST_DIRECTORY / name for name in ("comfy", "comfy_extras", "comfy_api")),
    *(Path(__file__).parents[1] / name for name in ("host", "guards", "policy")),
    Path(nn.__file__).parents[1],
)
_WRAPPER_TYPES = (WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
_FUNCTION_WRAPPER = "model_function_wrapper"
_BLOCK_REPLACEMENTS = "dit"
_NETWORK_METHODS = "network_methods"
# The extension points at which a patch can skip computation and return a cached result.
_CACHE_POINTS = (_FUNCTION_WRAPPER, *_WRAPPER_TYPES, _BLOCK_REPLACEMENTS, _NETWORK_METHODS)


def _is_foreign(patch: Any) -> bool:
    """Return whether the code of `patch`, a function or an object, is outside ComfyUI, torch and this pack."""
    if isinstance(patch, partial):
        return _is_foreign(patch.func)
    if not inspect.isroutine(patch):
        # Node modules are not always in `sys.modules`, so a class is located through its most derived method.
        attributes = (value for base in type(patch).__mro__ for value in vars(base).values())
        patch = next(filter(inspect.isfunction, attributes), None)
    code = getattr(inspect.unwrap(patch), "__code__", None)
    return code is None or not any(map(Path(code.co_filename).is_relative_to, _FIRST_PARTY_DIRECTORIES))


def _iterate_leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _iterate_leaves(branch)
    elif tree is not None:
        yield tree


def _find_replaced_methods(module: nn.Module) -> dict[str, Any]:
    """Return the object patches of the methods of `module`, which are set while its model is loaded."""
    return {name: value for name, value in vars(module).items() if callable(value) and hasattr(type(module), name)}


def _group_patches(network: nn.Module, options: Options) -> dict[str, Any]:
    """Return the patches at each of `_CACHE_POINTS`, and all others under an empty key."""
    transformer_options = options["transformer_options"]
    replacements = dict(transformer_options.get("patches_replace", {}))
    hook_options = options.get("to_load_options", {})
    submodules = list(network.modules())[1:]
    return {
        _FUNCTION_WRAPPER: options.get(_FUNCTION_WRAPPER),
        **{name: transformer_options.get("wrappers", {}).get(name) for name in _WRAPPER_TYPES},
        _BLOCK_REPLACEMENTS: replacements.pop(_BLOCK_REPLACEMENTS, None),
        _NETWORK_METHODS: _find_replaced_methods(network),
        "": [
            network,
            replacements,
            transformer_options.get("patches"),
            transformer_options.get("optimized_attention_override"),
            [hook_options.get(name) for name in ("patches", "patches_replace")],
            [hook_options.get("wrappers", {}).get(name) for name in _WRAPPER_TYPES],
            list(map(_find_replaced_methods, submodules)),
            # Leaf modules are excluded, because quantization packs replace them and preserve their behavior.
            list({type(module): module for module in submodules if module._modules}.values()),
        ],
    }


def find_patched_points(network: nn.Module, options: Options, controls: Collection[Any]) -> tuple[list[str], bool]:
    """Return the cache points that hold a foreign patch, and whether there is a foreign patch or control elsewhere."""
    groups = _group_patches(network, options)
    is_patched = {name: any(map(_is_foreign, _iterate_leaves(patches))) for name, patches in groups.items()}
    return [name for name in _CACHE_POINTS if is_patched[name]], is_patched[""] or any(map(_is_foreign, controls))


def _create_class_method_wrapper(module: nn.Module, name: str) -> Callable[..., Any]:
    return lambda _, *args, **kwargs: getattr(type(module), name)(module, *args, **kwargs)


@contextmanager
def bypass_patches(network: nn.Module, options: Options, points: Collection[str]) -> Iterator[Options]:
    """Yield a copy of `options` for calls that skip the foreign patches at the cache points `points`."""
    options = comfy.model_patcher.create_model_options_clone(options)
    transformer_options = options["transformer_options"]
    with ExitStack() as stack:
        for point in points:
            if point == _FUNCTION_WRAPPER:
                options.pop(point, None)
            elif point == _BLOCK_REPLACEMENTS:
                replacements = transformer_options["patches_replace"]
                replacements[point] = {
                    key: patch for key, patch in replacements[point].items() if not _is_foreign(patch)
                }
            elif point == _NETWORK_METHODS:
                for name in _find_replaced_methods(network):
                    stack.enter_context(wrap_methods(name, {network: _create_class_method_wrapper(network, name)}))
            else:
                for wrappers in transformer_options["wrappers"][point].values():
                    wrappers[:] = [wrapper for wrapper in wrappers if not _is_foreign(wrapper)]
        yield options
