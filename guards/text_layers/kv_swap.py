"""Makes selected attention blocks take their text keys and values from another prompt of the same length.

The other prompt is given as a delta: the difference between its embeddings and those that the sampler receives.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any
from uuid import UUID

import comfy.samplers
import comfy.utils
import torch
import torch.nn.functional as F
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key
from comfy.samplers import CFGGuider
from torch import Tensor, nn

from ...host import families
from ...host.method_patching import Function, wrap_methods
from .blocks import AttentionBlocks, get_projections

SWAP_KEY = "safeguard_word_swap"
_UNREACHED_LAYERS_MESSAGE = (
    "Safeguard's word swap cannot reach this model's text layers, because another node skips or replaces them. "
    "Remove that node, or leave the word swap's MODEL unconnected to have the prompt rewritten."
)

# The delta of each conditioning to swap, by the conditioning's uuid. Shape: (batch, tokens, channels).
EmbeddingDeltas = dict[UUID, Tensor]


class _RecordingComplete(Exception):
    """Ends the other prompt's forward pass after the last projection that is recorded."""


def _build_cross_attention_wrappers(denoiser: nn.Module, blocks: AttentionBlocks, delta: Tensor) -> dict[Any, Function]:
    def add_delta(forward: Function, embeddings: Tensor) -> Tensor:
        # Another pack's patch may have appended tokens to the prompt.
        padded_delta = F.pad(delta, (0, 0, 0, embeddings.shape[1] - delta.shape[1]))
        return forward(embeddings + padded_delta.to(embeddings))

    return {denoiser.get_submodule(name): add_delta for name in get_projections(blocks)}


def _track_calls(wrapper: Function, index: int, called_indices: list[int]) -> Function:
    def tracked_wrapper(*args: Any) -> Tensor:
        called_indices.append(index)
        return wrapper(*args)

    return tracked_wrapper


class _JointAttentionRecorder:
    """Records the text keys and values in one forward pass, and replays them in the next.

    In joint attention they depend on the image, so the other prompt needs a separate forward pass.
    """

    def __init__(self, denoiser: nn.Module, blocks: AttentionBlocks) -> None:
        self.projections = {
            denoiser.get_submodule(name): attention for name, attention in get_projections(blocks).items()
        }
        # Where text and image share one sequence, the output of these modules gives the text's token count.
        self.text_modules = {
            denoiser.get_submodule(attention.text_module) for attention in blocks.values() if attention.text_module
        }
        self.recorded_values: dict[nn.Module, Tensor] = {}
        self.text_token_count = 0

    def _select_keys_and_values(self, projection: Any, output: Tensor) -> Tensor:
        """Return the view of `output` that holds the text's keys and values."""
        attention = self.projections[projection]
        text_output = output[:, : self.text_token_count] if attention.text_module else output
        if len(attention.projections) == 1:  # A fused projection: queries, keys, values.
            return text_output[..., projection.in_features : 3 * projection.in_features]
        return text_output

    def _count_text_tokens(self, forward: Function, *args: Any, **kwargs: Any) -> Tensor:
        output = forward(*args, **kwargs)
        self.text_token_count = output.shape[1]
        return output

    def _build_wrappers(self, callback: Callable[[nn.Module, Tensor], None]) -> dict[Any, Function]:
        def wrap_projection(projection: nn.Module) -> Function:
            def wrap_forward(forward: Function, tokens: Tensor) -> Tensor:
                output = forward(tokens)
                callback(projection, self._select_keys_and_values(projection, output))
                return output

            return wrap_forward

        return {projection: wrap_projection(projection) for projection in self.projections}

    def _record_values(self, projection: nn.Module, values: Tensor) -> None:
        self.recorded_values[projection] = values.clone()
        if len(self.recorded_values) == len(self.projections):
            raise _RecordingComplete

    def _replay_values(self, projection: nn.Module, values: Tensor) -> None:
        values.copy_(self.recorded_values[projection])

    def build_recording_wrappers(self) -> dict[Any, Function]:
        return self._build_wrappers(self._record_values) | dict.fromkeys(self.text_modules, self._count_text_tokens)

    def build_replay_wrappers(self) -> dict[Any, Function]:
        if len(self.recorded_values) < len(self.projections):
            raise RuntimeError(_UNREACHED_LAYERS_MESSAGE)
        return self._build_wrappers(self._replay_values)


class _SwapRun:
    """The state of the swap during one sampling run."""

    def __init__(self, blocks: AttentionBlocks, is_joint: bool, deltas: EmbeddingDeltas) -> None:
        self.blocks = blocks
        self.is_joint = is_joint
        self.deltas = deltas
        # None until the prompt is evaluated. A cache may skip single evaluations, but not all of them.
        self.has_reached_layers: bool | None = None

    def _build_batch_delta(self, embeddings: Tensor, uuids: list[UUID]) -> Tensor:
        """Return the delta for a batch that concatenates the conditionings `uuids`."""
        batch_delta = torch.zeros_like(embeddings)
        for uuid, rows in zip(uuids, batch_delta.chunk(len(uuids)), strict=True):
            delta = self.deltas.get(uuid)
            if delta is not None:
                # To batch prompts of different lengths, ComfyUI repeats their tokens.
                repeat_count = embeddings.shape[1] // delta.shape[1]
                rows.copy_(comfy.utils.repeat_to_batch_size(delta, len(rows)).tile(repeat_count, 1))
        return batch_delta

    def apply_model(
        self,
        executor: WrapperExecutor,
        x: Tensor,
        sigma: Tensor,
        concat: Tensor | None,
        embeddings: Tensor,
        control: Any,
        options: dict[str, Any],
        **kwargs: Any,
    ) -> Tensor:
        if self.deltas.keys().isdisjoint(options["uuids"]):
            return executor(x, sigma, concat, embeddings, control, options, **kwargs)
        # Resolved on every call, because ComfyUI may run a copy of the model that was patched.
        model = executor.class_obj
        delta = self._build_batch_delta(embeddings, options["uuids"])
        options = families.disable_text_cache(model, options)
        if self.is_joint:
            recorder = _JointAttentionRecorder(model.diffusion_model, self.blocks)
            with wrap_methods("forward", recorder.build_recording_wrappers()), suppress(_RecordingComplete):
                # Without wrappers, because a cache would skip this pass or reuse its result for the next.
                model.apply_model(x, sigma, concat, embeddings + delta, control, options | {"wrappers": {}}, **kwargs)
            wrappers = recorder.build_replay_wrappers()
        else:
            wrappers = _build_cross_attention_wrappers(model.diffusion_model, self.blocks, delta)
        called_indices: list[int] = []
        tracked_wrappers = {
            module: _track_calls(wrapper, index, called_indices)
            for index, (module, wrapper) in enumerate(wrappers.items())
        }
        with wrap_methods("forward", tracked_wrappers):
            denoised = executor(x, sigma, concat, embeddings, control, options, **kwargs)
        self.has_reached_layers = self.has_reached_layers or len(set(called_indices)) == len(wrappers)
        return denoised


def _preprocess_delta(
    patcher: ModelPatcher, cond: dict[str, Any], delta: Tensor, noise: Tensor, latent: Tensor
) -> Tensor:
    """Pass `delta` through the model's `extra_conds`, so that it is padded like the embeddings of `cond`."""
    (encoded,) = comfy.samplers.encode_model_conds(
        patcher.model.extra_conds,
        [cond | {"cross_attn": delta}],
        noise,
        patcher.load_device,
        "positive",
        latent_image=latent,
        seed=0,
    )
    return encoded["model_conds"]["c_crossattn"].cond.to(patcher.load_device)


def patch_model(
    model: ModelPatcher, blocks: AttentionBlocks, is_joint: bool, find_deltas: Callable[[CFGGuider], EmbeddingDeltas]
) -> ModelPatcher:
    """Return a clone of `model` that swaps in `blocks`. `find_deltas` is called at the start of each sampling run."""

    def outer_sample(executor: WrapperExecutor, noise: Tensor, latent: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        guider = executor.class_obj
        deltas = find_deltas(guider)
        for cond in chain.from_iterable(guider.conds.values()):
            uuid = cond["uuid"]
            if uuid in deltas:
                deltas[uuid] = _preprocess_delta(guider.model_patcher, cond, deltas[uuid], noise, latent)
        swap_run = _SwapRun(blocks, is_joint, deltas)
        add_wrapper_with_key(WrappersMP.APPLY_MODEL, SWAP_KEY, swap_run.apply_model, guider.model_options, True)
        samples = executor(noise, latent, *args, **kwargs)
        if swap_run.has_reached_layers is False:
            raise RuntimeError(_UNREACHED_LAYERS_MESSAGE)
        return samples

    clone = model.clone()
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, SWAP_KEY)
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, SWAP_KEY, outer_sample)
    return clone
