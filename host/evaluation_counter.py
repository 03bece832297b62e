"""Counts a model's denoiser evaluations."""

from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from .method_patching import Function, wrap_methods


def add_evaluation_counter(model: ModelPatcher) -> tuple[ModelPatcher, list[int]]:
    """Return a clone of `model`, and a list to which it appends the size of each batch that it evaluates."""
    batch_sizes: list[int] = []

    def record_batch_size(apply_model: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        batch_sizes.append(len(x))
        return apply_model(x, *args, **kwargs)

    def sample_with_counter(executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
        # The method itself is wrapped, because Word Swap's second pass bypasses all APPLY_MODEL wrappers.
        patcher = executor.class_obj.model_patcher
        replicas = [patcher, *patcher.get_additional_models_with_key("multigpu")]
        with wrap_methods("apply_model", {replica.model: record_batch_size for replica in replicas}):
            return executor(*args, **kwargs)

    clone = model.clone()
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "safeguard_counting", sample_with_counter)
    return clone, batch_sizes
