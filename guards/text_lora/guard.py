"""The text LoRA behind the registry's interface."""

import uuid

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ...host import files
from ...models.categories import Category
from ..base import ModelGuard
from . import loading


class TextLoraGuard(ModelGuard):
    def __init__(self, file_name: str, strength: float) -> None:
        self._file_name = file_name
        self._strength = strength
        loading.read_lora(file_name)  # Raises for a missing or invalid file when the policy is loaded.
        self.required_files = list(filter(None, [files.find_model_file(loading.LORA_DIRECTORY_KEY, file_name)]))

    def patch_model(self, model: ModelPatcher, clip: CLIP, forced_category: Category | None) -> ModelPatcher:
        patched, _ = loading.load_lora(model, self._file_name, self._strength)
        for key, existing_patches in model.patches.items():
            is_shared_weight = len(patched.patches[key]) > len(existing_patches)
            if is_shared_weight and any(strength < 0 for strength, *_ in existing_patches):
                raise ValueError(
                    "This server's safety policy does not allow a LoRA or a merge of negative strength on this model."
                )
        # Deterministic for this model, because ComfyUI patches the weights again whenever the uuid changes.
        patched.patches_uuid = uuid.uuid5(model.patches_uuid, f"{self._file_name} {self._strength}")
        return patched
