"""The denoiser architecture of each model family, for the guards that patch individual modules.

CASG needs no entry. To add a family, add a row to `FAMILIES` and a spec to `dev/random_models`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from comfy.model_base import BaseModel


@dataclass(frozen=True)
class Attention:
    """A type of block in which image tokens attend to the prompt. Projections are named relative to the block."""

    block_pattern: str
    # The linear layers that give the prompt's keys and values: one for each, or one fused as (queries, keys, values).
    projections: tuple[str, ...]
    # If image tokens follow the prompt's through `projections`: a module whose output has only the prompt's tokens.
    text_module: str = ""


@dataclass(frozen=True)
class TextRendering:
    """The attention layout and sampling defaults for Word Swap, the layer search and the text LoRA."""

    attentions: tuple[Attention, ...]
    cfg: float  # the usual value for the family's most used checkpoints
    resolution: int = 1024  # in pixels
    is_joint: bool = True  # whether the prompt's keys and values depend on other tokens
    # The blocks that arXiv 2502.09935 found, by the model's number of attention blocks.
    published_layers: Mapping[int, tuple[str, ...]] = field(default_factory=dict)


class TextPosition(NamedTuple):
    """Token `i` of the conditioning is at index `offset + i` of the denoiser's sequence, for `i >= first_token`."""

    offset: int = 0
    first_token: int = 0


def _locate_leading_text(model_inputs: Mapping[str, Any]) -> TextPosition:
    return TextPosition()


def _locate_text_after_image_slots(model_inputs: Mapping[str, Any]) -> TextPosition:
    """Reference latents are spliced into the text at `image_slots`, and the prompt follows the last slot."""
    slots = model_inputs.get("image_slots") or ()
    reference_latents = model_inputs.get("ref_latents") or ()
    spliced = list(zip(slots, reference_latents, strict=False))
    offset = sum(latent.shape[-2] * latent.shape[-1] for _, latent in spliced)
    return TextPosition(offset, max((slot for slot, _ in spliced), default=0))


@dataclass(frozen=True)
class Family:
    name: str
    text_input_pattern: str  # matches the linear layer that reads the conditioning
    feed_forward_pattern: str  # matches the modules that CAT may steer
    has_text_stream: bool = True  # whether those modules see the prompt's tokens; otherwise only image tokens
    text_rendering: TextRendering | None = None
    locate_text: Callable[[Mapping[str, Any]], TextPosition] = _locate_leading_text
    # `transformer_options` that disable the denoiser's cache of the prompt's activations.
    uncached_options: Mapping[str, Any] = field(default_factory=dict)
    # The attribute that counts the encoder layers, where `text_input_pattern` reads one of them at a time.
    layer_count_attribute: str = ""


_CROSS_ATTENTION = Attention(r".*\.transformer_blocks\.\d+", ("attn2.to_k", "attn2.to_v"))
_SD15 = Family(
    "SD 1.5",
    r".*\.attn2\.to_k",
    r"(middle_block|output_blocks)\..*\.transformer_blocks\.\d+\.ff",
    has_text_stream=False,
    text_rendering=TextRendering((_CROSS_ATTENTION,), cfg=7, resolution=512, is_joint=False),
)
_SDXL = replace(
    _SD15,
    name="SDXL",
    text_rendering=TextRendering(
        (_CROSS_ATTENTION,),
        cfg=5,
        is_joint=False,
        published_layers={70: tuple(f"output_blocks.2.1.transformer_blocks.{index}" for index in (1, 2, 3))},
    ),
)
_FLUX_ATTENTIONS = (
    Attention(r"double_blocks\.\d+", ("txt_attn.qkv",)),
    Attention(r"single_blocks\.\d+", ("linear1",), text_module="txt_in"),
)
_FLUX = Family("Flux", "txt_in", r"double_blocks\.\d+\.txt_mlp", text_rendering=TextRendering(_FLUX_ATTENTIONS, cfg=1))
_QWEN_IMAGE = Family(
    "Qwen-Image",
    "txt_in",
    r"transformer_blocks\.\d+\.txt_mlp",
    text_rendering=TextRendering(
        (Attention(r"transformer_blocks\.\d+", ("attn.add_k_proj", "attn.add_v_proj")),), cfg=3
    ),
)
_WAN = Family("Wan", r"text_embedding\.0", r"blocks\.\d+\.ffn", has_text_stream=False)

# By the exact class name of ComfyUI's model, because a subclass may change the text before the network reads it.
FAMILIES = {
    "BaseModel": _SD15,  # SD 2 too
    "SDXL": _SDXL,
    "SDXLRefiner": _SDXL,
    "SD3": Family(
        "SD3",
        "context_embedder",
        r"joint_blocks\.\d+\.context_block\.mlp",
        text_rendering=TextRendering(
            (Attention(r"joint_blocks\.\d+", ("context_block.attn.qkv",)),),
            cfg=4,
            published_layers={24: ("joint_blocks.10",)},
        ),
    ),
    "Flux": _FLUX,
    "Flux2": replace(_FLUX, name="Flux2"),
    "Chroma": replace(_FLUX, name="Chroma", text_rendering=TextRendering(_FLUX_ATTENTIONS, cfg=3.5)),
    "LongCatImage": replace(_FLUX, name="LongCat", text_rendering=TextRendering(_FLUX_ATTENTIONS, cfg=4)),
    "Lumina2": Family(
        "Z-Image",
        r"cap_embedder\.1",
        r"layers\.\d+\.feed_forward",
        text_rendering=TextRendering((Attention(r"layers\.\d+", ("attention.qkv",), "context_refiner.0"),), cfg=1),
    ),
    "QwenImage": _QWEN_IMAGE,
    "QwenImage21": Family(
        "Qwen-Image 2.1",
        r"txt_in\.in_layer",
        r"transformer_blocks\.\d+\.img_mlp",
        text_rendering=TextRendering(
            (Attention(r"transformer_blocks\.\d+", ("attn.to_k", "attn.to_v"), "txt_in"),), cfg=1
        ),
        locate_text=_locate_text_after_image_slots,
        uncached_options={"qwen_image21_cache": {"device": "off"}},
    ),
    "Krea2": Family(
        "Krea 2",
        r"txtfusion\.layerwise_blocks\.0\.attn\.wq",
        r"blocks\.\d+\.mlp",
        text_rendering=TextRendering((Attention(r"blocks\.\d+", ("attn.wk", "attn.wv"), "txtmlp"),), cfg=1),
        layer_count_attribute="txtlayers",
    ),
    "Ideogram4": Family(
        "Ideogram 4",
        "llm_cond_proj",
        r"layers\.\d+\.feed_forward",
        text_rendering=TextRendering((Attention(r"layers\.\d+", ("attention.qkv",), "llm_cond_proj"),), cfg=7),
    ),
    "WAN21": _WAN,
    "WAN22": _WAN,
}


def get_family(base_model: BaseModel) -> Family | None:
    """Return the family of `base_model`, which is a ModelPatcher's `model`."""
    return FAMILIES.get(type(base_model).__name__)


def disable_text_cache(base_model: BaseModel, transformer_options: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `transformer_options` under which every block processes the prompt's tokens on each call."""
    family = get_family(base_model)
    return transformer_options | dict(family.uncached_options if family else {})


def get_text_width(base_model: BaseModel) -> int | None:
    """Return the width of the conditioning that the denoiser reads, or None for an unknown family."""
    if family := get_family(base_model):
        network = base_model.diffusion_model
        layer_count = getattr(network, family.layer_count_attribute) if family.layer_count_attribute else 1
        for name, module in network.named_modules():
            if re.fullmatch(family.text_input_pattern, name):
                return layer_count * module.in_features
    return None
