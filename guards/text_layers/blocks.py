"""A denoiser's text-attention blocks, in which the image attends to the prompt."""

import re
from dataclasses import dataclass

from comfy.model_patcher import ModelPatcher

from ...host import families
from ...host.families import Attention, TextRendering

AttentionBlocks = dict[str, Attention]  # By module name, in execution order.


@dataclass(frozen=True)
class TextLayers:
    """The attention blocks that determine rendered text."""

    names: tuple[str, ...]
    all_names: tuple[str, ...]  # Every text-attention block of the model.
    source: str  # How the blocks were selected. Reported as `layers_from`.


def _get_text_rendering(model: ModelPatcher) -> TextRendering | None:
    family = families.get_family(model.model)
    return family.text_rendering if family else None


def find_attention_blocks(model: ModelPatcher) -> AttentionBlocks:
    """Return the text-attention blocks of `model`. The result is empty for an unsupported architecture."""
    text_rendering = _get_text_rendering(model)
    if text_rendering is None:
        return {}
    modules = dict(model.model.diffusion_model.named_modules())
    return {
        name: attention
        for name in modules
        for attention in text_rendering.attentions
        if re.fullmatch(attention.block_pattern, name)
        and all(f"{name}.{projection}" in modules for projection in attention.projections)
    }


def require_attention_blocks(model: ModelPatcher, node_name: str) -> tuple[AttentionBlocks, TextRendering]:
    """Return the blocks of `model` and its family's text rendering settings, or raise if it is unsupported."""
    attention_blocks = find_attention_blocks(model)
    text_rendering = _get_text_rendering(model)
    if not (attention_blocks and text_rendering):
        family_names = dict.fromkeys(family.name for family in families.FAMILIES.values() if family.text_rendering)
        raise ValueError(
            f"{node_name} does not know the layers of a {type(model.model).__name__} model. It supports "
            f"{', '.join(family_names)}. Guard this model with Safeguard Word Swap and Safeguard Text Check."
        )
    return attention_blocks, text_rendering


def get_published_layers(model: ModelPatcher) -> TextLayers | None:
    """Return the text layers that the paper reports for the architecture of `model`, if there are any."""
    text_rendering = _get_text_rendering(model)
    if text_rendering is None:
        return None
    # SD3.5 Medium has the depth of SD3 Medium, but a second attention in some blocks.
    if getattr(model.model.diffusion_model, "x_block_self_attn_layers", None):
        return None
    all_names = tuple(find_attention_blocks(model))
    names = text_rendering.published_layers.get(len(all_names))
    return TextLayers(names, all_names, "published") if names else None


def require_matching_layers(model: ModelPatcher, layers: TextLayers) -> None:
    """Raise if `layers` belongs to a model with different attention blocks."""
    if tuple(find_attention_blocks(model)) != layers.all_names:
        raise ValueError(
            f"'layers' was found in another model, which has {len(layers.all_names)} blocks such as "
            f"{layers.all_names[0]}. Connect the same model to Safeguard Text Layers and to this node."
        )


def get_projections(attention_blocks: AttentionBlocks) -> dict[str, Attention]:
    """Return the module name of every text key and value projection, with the description of its block."""
    return {
        f"{name}.{projection}": attention
        for name, attention in attention_blocks.items()
        for projection in attention.projections
    }
