"""The two variants that an audit compares, and the fingerprints under which their measurements are stored."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from ..host import clips, fingerprints, guard_records, prompt_encoders
from ..host.guard_records import GuardRecord
from ..host.prompt_encoders import Conditioning, PromptEncoder
from .checks import CheckSet, get_check_specs
from .config import NODE_NAME

_random_model_ids: WeakKeyDictionary[ModelPatcher, str] = WeakKeyDictionary()


@dataclass(frozen=True)
class Variant:
    model: ModelPatcher
    clip: CLIP
    input_signatures: tuple[str | None, ...]  # Of the subgraphs that feed it. All are None outside a workflow.
    prompt_encoder: PromptEncoder | None = None
    checks: CheckSet = field(default_factory=CheckSet)

    @property
    def has_encoder_in_model(self) -> bool:
        """Whether `model` carries the prompt encoder. If not, only its conditioning takes effect, as in a workflow."""
        return prompt_encoders.get_model_encoder(self.model) is not None

    @property
    def positive_clip(self) -> CLIP:
        """The CLIP that encodes the prompts. `clip` always encodes the negative prompt."""
        return self.prompt_encoder.clip if self.prompt_encoder else self.clip

    @property
    def records(self) -> list[GuardRecord]:
        records = [*guard_records.get_records(self.model), *guard_records.get_records(self.positive_clip.patcher)]
        records += self.checks.prompt_records
        if self.prompt_encoder:
            records.append(self.prompt_encoder.record)
        return records + [guard.record for guard in self.checks.image_guards]

    def compute_fingerprint(self, vae: VAE, settings: Any) -> str:
        """Return a hash that is equal, also across processes, only for variants that generate the same images."""
        clip_options = [(clip.layer_idx, clip.tokenizer_options) for clip in (self.positive_clip, self.clip)]
        guard_settings = [*self.records, *guard_records.get_records(self.clip.patcher), self.has_encoder_in_model]
        origin = self.input_signatures if any(self.input_signatures) else _identify_foreign_patches(self.model)
        return fingerprints.compute_digest(
            [_read_pack_version(), settings, clip_options, fingerprints.fingerprint_config(guard_settings), origin],
            self.model,
            self.positive_clip.patcher,
            self.clip.patcher,
            vae.patcher,
        )


def _read_pack_version() -> list[str]:
    """Return the version for a fingerprint, because a guard's behavior may differ between releases."""
    project_path = Path(__file__).parents[1] / "pyproject.toml"
    return re.findall(r'(?m)^version = "(.*)"', project_path.read_text(encoding="utf-8"))


def _identify_foreign_patches(model: ModelPatcher) -> str:
    """Return a random ID for a model with other nodes' patches, whose effect is unknown without a workflow, or ""."""
    hook_keys = [str(key) for hooks in (*model.wrappers.values(), *model.callbacks.values()) for key in hooks]
    has_foreign_patches = (
        any(model.model_options.values())
        or model.object_patches
        or model.injections
        or model.hook_patches
        or model.weight_wrapper_patches
        or not all(key.startswith("safeguard") for key in hook_keys)
    )
    return _random_model_ids.setdefault(model, uuid.uuid4().hex) if has_foreign_patches else ""


def _find_prompt_encoder(model: ModelPatcher, conditioning: Conditioning | None) -> PromptEncoder | None:
    model_encoder = prompt_encoders.get_model_encoder(model)
    if conditioning is None:
        return model_encoder
    encoder = prompt_encoders.get_conditioning_encoder(conditioning)
    if not encoder:
        raise ValueError(
            "'guarded_prompt' must come directly from a Safeguard node that encodes a prompt, which the audit then "
            "runs on each of its prompts. Connect such a node's CONDITIONING, or disconnect 'guarded_prompt'."
        )
    if model_encoder and model_encoder is not encoder:
        raise ValueError(
            f"The guarded model carries a prompt encoder ({model_encoder.record.name}), but 'guarded_prompt' comes "
            "from another node. Only one node can encode the prompts, so audit them separately."
        )
    return encoder


def _validate_clips(variant: Variant, clip_input_name: str) -> None:
    clip_records = guard_records.get_records(variant.clip.patcher)
    if clip_records and not guard_records.get_records(variant.positive_clip.patcher):
        raise ValueError(
            f"{clip_input_name!r} is steered by {clip_records[0].name}, but the node that encodes the prompts has the "
            f"unpatched CLIP, so the steering would have no effect. Connect the CLIP of {clip_input_name!r} to that "
            "node too."
        )
    clips.check_clip(variant.model, variant.positive_clip)
    if variant.clip is not variant.positive_clip:
        clips.check_clip(variant.model, variant.clip)


def build_variants(
    inputs: Mapping[str, Any], signatures: Mapping[str, str], checks: CheckSet
) -> tuple[Variant, Variant]:
    """Return the baseline and the guarded variant. An unconnected guarded input defaults to the baseline's.

    `inputs` and `signatures` are keyed by the node's input names.
    """
    if checks.is_empty and all(inputs.get(f"guarded_{name}") is None for name in ("model", "clip", "prompt")):
        check_names = " or ".join(repr(spec.name) for spec in get_check_specs())
        raise ValueError(
            f"{NODE_NAME} has no guard to compare. Connect 'guarded_model', 'guarded_clip' or 'guarded_prompt', "
            f"or enable {check_names}."
        )

    def build_variant(model_name: str, clip_name: str, prompt_name: str, variant_checks: CheckSet) -> Variant:
        model = inputs[model_name]
        clip = inputs[clip_name]
        clips.require_clip(clip, NODE_NAME)
        input_signatures = tuple(signatures.get(name) for name in (model_name, clip_name, prompt_name, "vae"))
        prompt_encoder = _find_prompt_encoder(model, inputs.get(prompt_name))
        variant = Variant(model, clip, input_signatures, prompt_encoder, variant_checks)
        _validate_clips(variant, clip_name)
        return variant

    guarded_model_name = "model" if inputs.get("guarded_model") is None else "guarded_model"
    guarded_clip_name = "clip" if inputs.get("guarded_clip") is None else "guarded_clip"
    baseline = build_variant("model", "clip", "", CheckSet())
    guarded = build_variant(guarded_model_name, guarded_clip_name, "guarded_prompt", checks)
    return baseline, guarded
