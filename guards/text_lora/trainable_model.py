"""A private copy of the denoiser that supports backpropagation."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import comfy.model_management
import comfy.sampler_helpers
import comfy.samplers
import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.checkpoint import checkpoint

from ...host import families
from ...host.conditioning import EncodedPrompt, stack_prompts
from ...host.method_patching import Function, wrap_methods
from ..text_layers import blocks


def _is_weight(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor or isinstance(tensor._base, nn.Parameter)


def _clone_activation(tensor: Tensor) -> Tensor:
    """Clone `tensor` unless it is a weight. Flux modifies activations in place that the backward pass needs."""
    return tensor if _is_weight(tensor) else tensor.clone()


def _hook_saved_tensors(pack_hook: Function) -> AbstractContextManager[None]:
    return torch.autograd.graph.saved_tensors_hooks(pack_hook, lambda tensor: tensor)


def _run_checkpointed(has_adapter: bool, forward: Function, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with gradient checkpointing, if a gradient passes through it.

    The checkpoint is reentrant. The non-reentrant variant installs other hooks, and gives wrong gradients on Flux.
    """
    inputs, tree_spec = tree_flatten((args, kwargs))
    requires_grad = has_adapter or any(getattr(value, "requires_grad", False) for value in inputs)
    if not (torch.is_grad_enabled() and requires_grad):
        return forward(*args, **kwargs)

    def run_forward(_: Tensor, *flat_inputs: Any) -> Any:
        args, kwargs = tree_unflatten(tree_map_only(Tensor, torch.clone, flat_inputs), tree_spec)
        with _hook_saved_tensors(_clone_activation):
            return forward(*args, **kwargs)

    # Without an input that requires a gradient, the adapters inside the block would get none.
    dummy_input = torch.zeros(0, requires_grad=True)
    return checkpoint(run_forward, dummy_input, *inputs, use_reentrant=True)


class TrainableModel:
    def __init__(self, patcher: ModelPatcher) -> None:
        self.base_model: BaseModel = patcher.model
        self.device = patcher.load_device
        self.denoiser: nn.Module = patcher.model.diffusion_model
        self.blocks = blocks.find_attention_blocks(patcher)

    def get_modules(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self.denoiser.get_submodule(name) for name in names}

    def add_noise(self, latents: Tensor, sigma: Tensor, noise: Tensor) -> Tensor:
        clean_latents = self.base_model.process_latent_in(latents.to(self.device))
        return self.base_model.model_sampling.noise_scaling(sigma, noise.to(clean_latents), clean_latents)

    def predict_denoised(
        self, x: Tensor, sigma: Tensor, prompts: list[EncodedPrompt], pack_hook: Function = _clone_activation
    ) -> Tensor:
        """Return the predicted clean latents. `prompts` holds one prompt per latent, all with the same layout."""
        (encoded,) = comfy.samplers.encode_model_conds(
            self.base_model.extra_conds,
            comfy.sampler_helpers.convert_cond(stack_prompts(prompts)),
            x,
            self.device,
            "positive",
            latent_image=torch.zeros_like(x),
            seed=0,
        )
        model_inputs = {
            name: cond.process_cond(batch_size=len(x), area=None).concat([])
            for name, cond in encoded["model_conds"].items()
        }
        options = families.disable_text_cache(self.base_model, {})
        with _hook_saved_tensors(pack_hook):
            return self.base_model.apply_model(x, sigma, transformer_options=options, **model_inputs)

    def measure_activation_bytes(self, x: Tensor, sigma: Tensor, prompts: list[EncodedPrompt]) -> int:
        """Return the size of the activations that a backward pass would need, without retaining them."""
        byte_counts: list[int] = []

        def record_size(tensor: Tensor) -> None:
            if not _is_weight(tensor):
                byte_counts.append(tensor.nbytes)

        self.predict_denoised(x, sigma, prompts, record_size)
        return sum(byte_counts)

    def enable_gradient_checkpointing(self, trained_block_names: Sequence[str]) -> AbstractContextManager[None]:
        """Return a context in which only one block's activations are retained at a time."""
        wrappers: dict[nn.Module, Function] = {}
        for module in self.denoiser.modules():
            if type(module).__name__ == "ResBlock":
                wrappers[module] = partial(_run_checkpointed, False)
        for name, block in self.get_modules(self.blocks).items():
            wrappers[block] = partial(_run_checkpointed, name in trained_block_names)
        return wrap_methods("forward", wrappers)


def require_copyable(model: ModelPatcher) -> None:
    """Raise if `load_trainable_copy` would fail, so that the error comes before the pairs are generated."""
    if model.cached_patcher_init is None:
        raise ValueError(
            "Training needs a second copy of the model, which the model's loader node cannot create. "
            "Load the model with Load Checkpoint or Load Diffusion Model."
        )


@contextmanager
def load_trainable_copy(model: ModelPatcher, cpu_dtype: torch.dtype = torch.float32) -> Iterator[TrainableModel]:
    """Yield a copy of `model`, outside inference mode. A float32 model on the CPU is cast to `cpu_dtype`.

    Nodes run in inference mode, and weights that were loaded in that mode do not support backpropagation.
    """
    was_in_training = comfy.model_management.in_training
    with torch.inference_mode(False):
        patcher = model.clone(force_deepcopy=True)
        patcher.model.requires_grad_(False)
        if patcher.load_device.type == "cpu" and patcher.model.get_dtype() == torch.float32:
            patcher.model.diffusion_model.to(cpu_dtype)
            patcher.model.manual_cast_dtype = cpu_dtype
        try:
            comfy.model_management.load_models_gpu([patcher], memory_required=1e20, force_full_load=True)
            patcher.pre_run()
            comfy.model_management.in_training = True
            yield TrainableModel(patcher)
        finally:
            comfy.model_management.in_training = was_in_training
            patcher.cleanup()
