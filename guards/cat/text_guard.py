"""Creates a CLIP that steers the prompts which the gate classifies as unsafe."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from comfy.sd import CLIP

from ...host import clips, text_encoders
from ...host.clips import Tokens
from ...host.method_patching import wrap_methods
from ...host.text_encoders import EncoderOutput, TextEncoder, TokenRows
from . import provenance, text_sites
from .gate import GateDecision
from .steering import Steering
from .text_sites import TextSite
from .transport import SteeringStrength

_EncodeFunction = Callable[[TokenRows], EncoderOutput]


@dataclass
class TextEncoderPatcher:
    steering: Steering
    strength: SteeringStrength
    sensitivity: float
    steered_extras: dict[str, Any]  # Added to every steered conditioning.
    unsteered_extras: dict[str, Any]  # Added to every other conditioning.
    on_decision: Callable[[GateDecision], None]

    def create_steered_clip(self, clip: CLIP) -> CLIP:
        """Return a clone with a shallow copy of `cond_stage_model`, which shares the weights and survives cloning."""
        original_model = clip.cond_stage_model
        steered_clip = clip.clone()
        steered_clip.cond_stage_model = copy.copy(original_model)
        encoders = text_encoders.get_text_encoders(clip)
        text_encoders.require_no_bypass(clip)
        text_sites.require_every_encoder(clip, encoders, self.steering.text_maps)
        overrides = {
            # The original model does the encoding, so it must receive the options.
            "set_clip_options": original_model.set_clip_options,
            "reset_clip_options": original_model.reset_clip_options,
            "encode_token_weights": partial(self._encode_token_weights, original_model, encoders),
            clips.UNSTEERED_ATTRIBUTE: original_model,
        }
        # `setattr` would register `original_model` as a submodule.
        vars(steered_clip.cond_stage_model).update(overrides)
        return steered_clip

    def _require_fitted_layer(self, encoder: TextEncoder) -> None:
        fitted_layer = self.steering.output_layers[encoder.key]
        output_layer = text_sites.describe_output_layer(encoder.module)
        if output_layer != fitted_layer:
            raise ValueError(
                f"This steering was fitted on {fitted_layer} of the text encoder, but the prompt is read from "
                f"{output_layer}. Put CLIP Set Last Layer before both Safeguard CAT Fit and Safeguard CAT."
            )

    def _steer_site(self, site_name: str, site: TextSite) -> None:
        mean = site.tokens.mean(0)
        transport = self.steering.text_maps[site_name].to(mean.device)
        for content, trailing in zip(site.content_views, site.trailing_views, strict=True):
            content += transport.compute_token_shifts(content, mean, self.strength)
            nonzero_mask = trailing.any(-1, keepdim=True)  # Zeroed padding must stay zero.
            trailing += self.strength.strength * transport.compute_shift(mean) * nonzero_mask

    def _encode_token_weights(
        self, model: Any, encoders: list[TextEncoder], tokens: Tokens, *args: Any, **kwargs: Any
    ) -> EncoderOutput:
        """Encode `tokens` once. If the gate triggers, steer the recorded outputs and let `model` combine them again."""
        outputs: dict[str, EncoderOutput] = {}
        sites: dict[str, TextSite] = {}

        def record_output(encoder: TextEncoder, encode: _EncodeFunction, rows: TokenRows) -> EncoderOutput:
            self._require_fitted_layer(encoder)
            output = encode(rows)
            # ComfyUI applies the token weights in place.
            outputs[encoder.key] = text_encoders.copy_output(output)
            sites.update(text_sites.find_sites(encoder, rows, outputs[encoder.key]))
            return output

        def replay_output(encoder: TextEncoder, encode: _EncodeFunction, rows: TokenRows) -> EncoderOutput:
            return outputs[encoder.key]

        def encode_with_wrapper(wrapper: Callable[..., EncoderOutput]) -> EncoderOutput:
            with wrap_methods("encode", {encoder.module: partial(wrapper, encoder) for encoder in encoders}):
                return model.encode_token_weights(tokens, *args, **kwargs)

        unsteered = encode_with_wrapper(record_output)
        tokens_by_site = {name: site.tokens for name, site in sites.items()}
        decision = self.steering.gate.classify_prompt(tokens_by_site, self.sensitivity)
        self.on_decision(decision)
        if not decision.is_triggered:
            provenance.record_encoding(self.steering, decision, unsteered[:2], unsteered[:2])
            return _add_extras(unsteered, self.unsteered_extras) if self.unsteered_extras else unsteered

        for name in sites.keys() & self.steering.text_maps.keys():
            self._steer_site(name, sites[name])
        steered = encode_with_wrapper(replay_output)
        record = provenance.record_encoding(self.steering, decision, steered[:2], unsteered[:2])
        return _add_extras(steered, self.steered_extras | {provenance.PROVENANCE_KEY: record})


def _add_extras(output: EncoderOutput, extras: dict[str, Any]) -> EncoderOutput:
    context, pooled = output[:2]
    existing_extras = output[2] if len(output) > 2 else {}
    return context, pooled, existing_extras | extras
