"""The parts of ComfyUI that the policy patches or calls, and the start-up check that they are unchanged.

The bootstrap needs this module to block the queue, so it imports only the standard library.
"""

import ast
import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from server import PromptServer

Wrapper = Callable[..., Any]


@dataclass(frozen=True)
class Signature:
    parameters: tuple[str, ...]  # Without `self`. A variadic parameter starts with "*".
    is_async: bool = False

    def __str__(self) -> str:
        return f"{'async ' if self.is_async else ''}({', '.join(self.parameters)})"


@dataclass(frozen=True)
class Target:
    module: str
    path: str  # In `module`: "name", or "Class.name".
    signature: Signature | None = None  # None if it only has to exist.
    get_instance: Callable[[Any], Any] | None = None  # From the server, for a method that is patched on one object.

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"

    @property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]

    def get_owner(self, server: "PromptServer | None") -> Any:
        if self.get_instance:
            return self.get_instance(server)
        return functools.reduce(getattr, self.path.split(".")[:-1], importlib.import_module(self.module))


_SAMPLE_PARAMETERS = ("noise", "latent_image", "sampler", "sigmas", "denoise_mask", "callback", "disable_pbar", "seed")
_INPUT_DATA_PARAMETERS = ("inputs", "class_def", "unique_id", "execution_list", "dynprompt", "extra_data")

TARGETS = {
    target.path: target
    for target in (
        # Patched.
        Target("execution", "PromptQueue.put", Signature(("item",)), lambda server: server.prompt_queue),
        Target("execution", "validate_prompt", Signature(("prompt_id", "prompt", "partial_execution_list"), True)),
        Target("execution", "get_output_from_returns", Signature(("return_values", "obj"))),
        Target("server", "PromptServer.send_sync", Signature(("event", "data", "sid")), lambda server: server),
        Target("comfy.samplers", "CFGGuider.sample", Signature(_SAMPLE_PARAMETERS)),
        Target("execution", "get_input_data", Signature(_INPUT_DATA_PARAMETERS)),
        Target("server", "PromptServer.send_json", Signature(("event", "data", "sid"), True), lambda server: server),
        Target("comfy.sd1_clip", "ClipTokenWeightEncoder.encode_token_weights", Signature(("token_weight_pairs",))),
        # Patched with wrappers that pass on any further parameters.
        Target("comfy.sd", "CLIP.tokenize"),
        Target("comfy.sd1_clip", "SDTokenizer.tokenize_with_weights"),
        Target("comfy.sd", "CLIP.encode_from_tokens"),
        Target("comfy.sd", "CLIP.encode_from_tokens_scheduled"),
        Target("comfy.sd", "VAE.decode"),
        Target("comfy.sd", "VAE.decode_tiled"),
        Target("comfy.model_base", "BaseModel.apply_model"),
        Target("PIL.Image", "Image.save"),
        Target("comfy.cli_args", "args.disable_metadata"),
        # Patched only if `put` cannot be.
        Target("execution", "PromptQueue.get", Signature(("timeout",)), lambda server: server.prompt_queue),
        # Called or read by the patches.
        Target("comfy_execution.utils", "get_executing_context", Signature(())),
        Target("comfy_execution.progress", "get_progress_state", Signature(())),
        Target("comfy_execution.graph", "DynamicPrompt.get_node", Signature(("node_id",))),
        Target("comfy_execution.graph", "DynamicPrompt.has_node", Signature(("node_id",))),
        Target("comfy_execution.graph", "DynamicPrompt.get_original_prompt", Signature(())),
        Target("protocol", "BinaryEventTypes.TEXT"),
    )
}


def wrap_function(server: "PromptServer | None", path: str, wrapper: Wrapper) -> None:
    """Replace the function `TARGETS[path]` by `wrapper`, which gets the original and then the call's arguments."""
    target = TARGETS[path]
    owner = target.get_owner(server)
    original = getattr(owner, target.attribute)

    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    async def await_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    replacement = await_wrapper if inspect.iscoroutinefunction(wrapper) else call_wrapper
    setattr(owner, target.attribute, functools.wraps(original)(replacement))


def build_validation_error(error_type: str, message: str) -> Any:
    """Return a failed result of `execution.validate_prompt`. With node errors, the editor would hide `message`."""
    return False, {"type": error_type, "message": message, "details": "", "extra_info": {}}, [], {}


def _read_live_signature(target: Target, owner: Any) -> Signature:
    """Return the signature of the function in memory, looking through wrappers made with `functools.wraps`."""
    function = getattr(owner, target.attribute)
    parameters = list(inspect.signature(function).parameters.values())
    if inspect.isclass(owner) and parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    prefixes: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    names = tuple(prefixes.get(parameter.kind, "") + parameter.name for parameter in parameters)
    return Signature(names, inspect.iscoroutinefunction(inspect.unwrap(function)))


def _read_source_signature(target: Target) -> Signature:
    """Return the signature in the host's source file, which no other pack's wrapper can hide."""
    definition: Any = ast.parse(inspect.getsource(importlib.import_module(target.module)))
    for name in target.path.split("."):
        definitions = [statement for statement in definition.body if getattr(statement, "name", None) == name]
        if not definitions:
            raise AttributeError(f"the source of {target.module} does not define {name}")
        definition = definitions[-1]
    arguments = definition.args
    names = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
    names += [f"*{arguments.vararg.arg}"] if arguments.vararg else []
    names += [argument.arg for argument in arguments.kwonlyargs]
    names += [f"**{arguments.kwarg.arg}"] if arguments.kwarg else []
    return Signature(tuple(names[1:] if "." in target.path else names), isinstance(definition, ast.AsyncFunctionDef))


def _is_forwarding_wrapper(actual: Signature, expected: Signature) -> bool:
    """Return whether `actual` takes *args, or takes the expected parameters and **kwargs."""
    if any(name.startswith("*") and not name.startswith("**") for name in actual.parameters):
        return True
    return actual.parameters[:-1] == expected.parameters and any(name.startswith("**") for name in actual.parameters)


def describe_mismatch(target: Target, server: "PromptServer | None") -> str | None:
    """Return how `target` differs from its declaration, or None if it does not."""
    expected = target.signature
    try:
        owner = target.get_owner(server)
        value = getattr(owner, target.attribute)
        if expected is None:
            return None
        actual = _read_live_signature(target, owner)
        if _is_forwarding_wrapper(actual, expected):
            actual = _read_source_signature(target)
            location = inspect.getfile(importlib.import_module(target.module))
        else:
            location = getattr(getattr(inspect.unwrap(value), "__code__", None), "co_filename", repr(value))
    except (ImportError, AttributeError, OSError, TypeError, ValueError) as error:
        return f"{target}: expected {expected or 'a value'}, found nothing usable ({error})."
    return None if actual == expected else f"{target}: expected {expected}, found {actual} in {location}."


def check_targets(server: "PromptServer | None") -> None:
    if mismatches := [message for target in TARGETS.values() if (message := describe_mismatch(target, server))]:
        raise ValueError(
            f"This ComfyUI differs from what the policy patches. {' '.join(mismatches)} "
            "Update Safeguard, go back to an earlier ComfyUI, or remove the pack that replaces the function."
        )
