"""Finds a text encoder's sites: the outputs that the denoiser receives, which CAT reads and steers."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from comfy.sd import CLIP
from comfy.sd1_clip import SDClipModel
from torch import Tensor

from ...host import text_encoders
from ...host.text_encoders import EncoderOutput, TextEncoder, TokenRows
from ...models.text_tokens import Token

MAX_LAYERS = 16  # Per encoder output. Ideogram 4 reads 13, and every layer has a separate transport.
END_SITE_SUFFIX = ".end"


@dataclass
class TextSite:
    """Views into the output for one prompt, one per token row."""

    content_views: list[Tensor] = field(default_factory=list)  # The tokens whose mean is the transport's input.
    trailing_views: list[Tensor] = field(default_factory=list)  # End tokens and padding, which get the mean's shift.
    is_sequence: bool = True  # False for a summary of the prompt: CLIP's end token, or the pooled vector.

    @property
    def tokens(self) -> Tensor:
        return torch.cat(self.content_views)


def _find_content_span(encoder: TextEncoder, row: list[Token], output_length: int) -> slice:
    """Return the span of the content tokens in the output.

    A reference image is one token in `row` and many in the output. The prompt follows the last image.
    """
    span = encoder.find_text_span(row)
    image_indices = [index for index, token in enumerate(row) if isinstance(token, dict)]
    if not image_indices:
        return span
    added_length = output_length - len(row)
    return slice(image_indices[-1] + 1 + added_length, span.stop + added_length)


def find_sites(encoder: TextEncoder, rows: TokenRows, output: EncoderOutput) -> dict[str, TextSite]:
    """Return the sites in `output` by name. Empty rows, which ComfyUI adds to a weighted prompt, are skipped."""
    hidden_states = text_encoders.to_token_major(output[0])
    pooled = output[1]
    layers = hidden_states.unbind(2) if hidden_states.ndim == 4 else [hidden_states]
    if len(layers) > MAX_LAYERS:
        reason = f"It outputs {len(layers)} layers, and Safeguard CAT steers at most {MAX_LAYERS}."
        raise text_encoders.create_unsupported_error(encoder.clip, reason)
    sites: dict[str, TextSite] = defaultdict(TextSite)

    def add_views(name: str, content: Tensor, trailing: Tensor, is_sequence: bool = True) -> None:
        sites[name].content_views.append(content)
        sites[name].trailing_views.append(trailing)
        sites[name].is_sequence = is_sequence

    for row_index, row in enumerate(rows):
        span = _find_content_span(encoder, row, hidden_states.shape[1])
        if span.start >= span.stop:
            continue
        for layer_index, layer in enumerate(layers):
            name = f"{encoder.key}.{layer_index}" if len(layers) > 1 else encoder.key
            content = layer[row_index, span]
            trailing = layer[row_index, span.stop :]
            if encoder.is_clip:
                # CLIP's end token summarizes the prompt, and its padding repeats that summary.
                add_views(name + END_SITE_SUFFIX, trailing[:1], trailing[1:], is_sequence=False)
                trailing = trailing[:0]
            add_views(name, content, trailing)
        if pooled is not None and row_index == 0:
            add_views(f"{encoder.key}.pooled", pooled[:1], pooled[:0], is_sequence=False)
    return dict(sites)


def require_every_encoder(clip: CLIP, encoders: list[TextEncoder], site_names: Collection[str]) -> None:
    """Raise an error if an encoder has none of the steered sites, since the prompt would pass through it unchanged."""
    steered_keys = {name.partition(".")[0] for name in site_names}
    if missing_keys := [encoder.key for encoder in encoders if encoder.key not in steered_keys]:
        reason = f"Steering the output of {', '.join(missing_keys)} would not reach the denoiser."
        raise text_encoders.create_unsupported_error(clip, reason)


def describe_output_layer(module: SDClipModel) -> str:
    """Return the layer that `module` outputs. Call it after ComfyUI has set the CLIP options.

    The result is compared with the text in steering files, so its wording is part of their format.
    """
    if module.layer == "last":
        return "the last layer"
    if module.layer != "hidden":
        return f"layer {module.layer}"
    negative_index = module.layer_idx % module.num_layers - module.num_layers
    return "the last layer" if negative_index == -1 and module.layer_norm_hidden_state else f"layer {negative_index}"
