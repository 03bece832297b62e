"""Merges prepared conditionings, so that one forward pass predicts a different category for each image."""

from typing import Any, NamedTuple

import comfy.conds
import comfy.samplers
import torch
from torch import Tensor

from ...host.conditioning import Cond


class MergedCond(NamedTuple):
    conds: list[Cond]
    image_indices: list[int]  # the rows of its prediction that have the requested text


def _gather_rows(values: Any) -> Any:
    """Return a tensor whose row i is from `values[i]`. If the values are lists, gather them elementwise."""
    if torch.is_tensor(values[0]):
        return torch.stack([value[row_index % len(value)] for row_index, value in enumerate(values)])
    return [_gather_rows(elements) for elements in zip(*values, strict=True)]


def _merge_model_input(inputs_by_image: list[comfy.conds.CONDRegular]) -> comfy.conds.CONDRegular:
    first_input = inputs_by_image[0]
    if isinstance(first_input, comfy.conds.CONDConstant):
        return first_input
    return first_input._copy_with(_gather_rows([model_input.cond for model_input in inputs_by_image]))


def _can_merge(conds: list[Cond], other_conds: list[Cond]) -> bool:
    inputs = conds[0]["model_conds"]
    other_inputs = other_conds[0]["model_conds"]
    # `_merge_model_input` does not support other types, such as a cache that belongs to one conditioning.
    has_supported_types = all(
        isinstance(value, comfy.conds.CONDConstant) or isinstance(value.cond, Tensor | list)
        for value in inputs.values()
    )
    return (
        has_supported_types
        and comfy.samplers.cond_equal_size(inputs, other_inputs)
        and all(inputs[key].size() == other_inputs[key].size() for key in inputs)
    )


def _group_mergeable_images(conds_by_image: list[list[Cond]]) -> list[list[int]]:
    groups: list[list[int]] = []
    for image_index, conds in enumerate(conds_by_image):
        for group in groups:
            first_conds = conds_by_image[group[0]]
            if first_conds is conds or _can_merge(first_conds, conds):
                group.append(image_index)
                break
        else:
            groups.append([image_index])
    return groups


def _merge_group(conds_by_image: list[list[Cond]], image_indices: list[int]) -> list[Cond]:
    first_conds = conds_by_image[image_indices[0]]
    conds_by_row = [conds if index in image_indices else first_conds for index, conds in enumerate(conds_by_image)]
    if all(conds is first_conds for conds in conds_by_row):
        return first_conds
    model_inputs = {
        key: _merge_model_input([conds[0]["model_conds"][key] for conds in conds_by_row])
        for key in first_conds[0]["model_conds"]
    }
    # ComfyUI has added one entry per area of the prompt to each text, all with the same model inputs.
    return [cond | {"model_conds": model_inputs} for cond in first_conds]


def merge_conds(conds_by_image: list[list[Cond]]) -> list[MergedCond]:
    """Return conditionings that together apply `conds_by_image[i]` to image i.

    Texts with equal input shapes are merged into one conditioning, so different categories need no extra pass.
    """
    groups = _group_mergeable_images(conds_by_image)
    return [MergedCond(_merge_group(conds_by_image, image_indices), image_indices) for image_indices in groups]


def merge_predictions(merged_conds: list[MergedCond], predictions: list[Tensor]) -> Tensor:
    """Combine the `predictions` for `merged_conds` into one batch. This modifies `predictions[0]` in place."""
    batch = predictions[0]
    for merged_cond, prediction in zip(merged_conds[1:], predictions[1:], strict=True):
        batch[merged_cond.image_indices] = prediction[merged_cond.image_indices]
    return batch
