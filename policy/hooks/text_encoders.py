"""Patches the tokenizers and text encoders, which every pack's prompt passes, so that the sampler can know its text."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from comfy.sd import CLIP

from ...host import prompt_tracing
from .. import host_patches
from ..execution_state import ExecutionState
from ..guard_set import GuardSet

if TYPE_CHECKING:
    from server import PromptServer

Function = Callable[..., Any]


def install_hooks(server: "PromptServer", guards: GuardSet, execution: ExecutionState) -> None:
    def tokenize_text(tokenize: Function, clip: CLIP | None, text: Any, /, *args: Any, **kwargs: Any) -> Any:
        node = execution.get_running_node()
        if prompt_tracing.is_suspended() or not isinstance(text, str) or node.is_measuring:
            return tokenize(text, *args, **kwargs)
        other_texts = [value for value in kwargs.values() if isinstance(value, str)]
        with prompt_tracing.suspend_tracing():
            prepared, source = guards.prompts.prepare_text(node, text, clip, other_texts)
            return prompt_tracing.trace_tokens(tokenize(prepared, *args, **kwargs), source)

    def tokenize_with_clip(original: Function, clip: CLIP, /, text: Any, *args: Any, **kwargs: Any) -> Any:
        return tokenize_text(partial(original, clip), clip, text, *args, **kwargs)

    def tokenize_without_clip(original: Function, tokenizer: Any, /, text: Any, *args: Any, **kwargs: Any) -> Any:
        return tokenize_text(partial(original, tokenizer), None, text, *args, **kwargs)

    def encode_with_clip(original: Function, clip: CLIP, /, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        if prompt_tracing.is_suspended():
            return original(clip, tokens, *args, **kwargs)
        sources = [replace(source, clip=clip) for source in prompt_tracing.get_token_sources(tokens)]
        with prompt_tracing.suspend_tracing():
            is_negative = all(source.is_likely_negative for source in sources)
            encoded = original(clip if is_negative else guards.patch_clip(clip), tokens, *args, **kwargs)
        prompt_tracing.trace_tensors(encoded, sources)
        return encoded

    def encode_without_clip(original: Function, encoder: Any, /, token_weight_pairs: Any) -> Any:
        """Packs with prompt weights of their own call the single encoders."""
        encoded = original(encoder, token_weight_pairs)
        if not prompt_tracing.is_suspended():
            prompt_tracing.trace_tensors(encoded, prompt_tracing.get_token_sources(token_weight_pairs))
        return encoded

    host_patches.wrap_function(server, "CLIP.tokenize", tokenize_with_clip)
    host_patches.wrap_function(server, "SDTokenizer.tokenize_with_weights", tokenize_without_clip)
    host_patches.wrap_function(server, "CLIP.encode_from_tokens", encode_with_clip)
    host_patches.wrap_function(server, "CLIP.encode_from_tokens_scheduled", encode_with_clip)
    host_patches.wrap_function(server, "ClipTokenWeightEncoder.encode_token_weights", encode_without_clip)
