"""The demo model's network: a small instance of ComfyUI's MMDiT that operates on pixels."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from einops import rearrange
from safetensors.torch import save_file
from torch import Tensor, nn

from . import rendering

if TYPE_CHECKING:
    from comfy.ldm.modules.diffusionmodules.mmdit import MMDiT

DEPTH = 4  # MMDiT uses it as both the block count and the head count.
HEAD_DIM = 64
HIDDEN_SIZE = HEAD_DIM * DEPTH
CONTEXT_DIM = 768
PATCH_SIZE = 8
ROW_COUNT = rendering.HEIGHT // PATCH_SIZE
COLUMN_COUNT = rendering.WIDTH // PATCH_SIZE
TILE_COUNT = rendering.SLOT_COUNT + rendering.LETTER_CELL_COUNT
SD3_LATENT_CHANNELS = 16
# The resolution to request from ComfyUI, which divides it by 8 to get the size of an SD3 latent.
METADATA = {"modelspec.resolution": f"{8 * rendering.WIDTH}x{8 * rendering.HEIGHT}"}


def build_network() -> "MMDiT":
    from comfy.ldm.modules.diffusionmodules.mmdit import MMDiT

    network = MMDiT(
        input_size=None,
        patch_size=PATCH_SIZE,
        in_channels=3,
        depth=DEPTH,
        qk_norm="rms",
        pos_embed_max_size=COLUMN_COUNT,
        num_patches=COLUMN_COUNT**2,
        context_embedder_config={
            "target": "torch.nn.Linear",
            "params": {"in_features": CONTEXT_DIM, "out_features": HIDDEN_SIZE},
        },
        operations=nn,
    )
    network.pos_embed = nn.Parameter(torch.zeros_like(network.pos_embed))
    _initialize_weights(network)
    return network


def _build_position_codes() -> Tensor:
    """Return two one-hot codes per patch, shaped (ROW_COUNT, COLUMN_COUNT, TILE_COUNT + 4).

    The first code is the patch's tile (an icon slot or a letter cell), and the second its position in a 2x2 block.
    """
    row, column = torch.meshgrid(torch.arange(ROW_COUNT), torch.arange(COLUMN_COUNT), indexing="ij")
    tile_index = torch.where(row < 2, column // 2, rendering.SLOT_COUNT + column)
    quadrant_index = row % 2 * 2 + column % 2
    return torch.cat([F.one_hot(tile_index, TILE_COUNT), F.one_hot(quadrant_index)], dim=-1).float()


@torch.no_grad()
def _initialize_weights(network: "MMDiT") -> None:
    """Initialize `network` with structure that would otherwise take most of an hour of training to learn."""
    for name, parameter in network.named_parameters():
        if ".ln_" in name:
            nn.init.ones_(parameter)
        elif "adaLN" in name or name.endswith("bias"):
            nn.init.zeros_(parameter)
    nn.init.normal_(network.context_embedder.weight, std=0.15)

    # The velocity is mostly the input noise, so the patch embedding and the final layer start as inverses of each
    # other. The position codes use an orthogonal subspace.
    position_codes = _build_position_codes()
    basis = nn.init.orthogonal_(torch.empty(HIDDEN_SIZE, HIDDEN_SIZE))
    pixel_basis = basis[: 3 * PATCH_SIZE**2]
    position_basis = basis[-position_codes.shape[-1] :]
    network.x_embedder.proj.weight.copy_(rearrange(pixel_basis, "(p q c) d -> d c p q", p=PATCH_SIZE, q=PATCH_SIZE))
    network.final_layer.linear.weight.copy_(pixel_basis)
    # ComfyUI takes a center crop of the square position table.
    first_row = (COLUMN_COUNT - ROW_COUNT) // 2
    position_table = network.pos_embed.view(COLUMN_COUNT, COLUMN_COUNT, HIDDEN_SIZE)
    position_table[first_row : first_row + ROW_COUNT] = 7 * position_codes @ position_basis

    for block in network.joint_blocks:
        for stream in (block.x_block, block.context_block):
            if not stream.pre_only:
                stream.adaLN_modulation[1].bias.view(6, HIDDEN_SIZE)[[2, 5]] = 0.5  # the attention and MLP gates
        # An icon's four patches must be consistent, so the first head initially attends within its tile.
        qkv_weight = block.x_block.attn.qkv.weight.view(3, DEPTH, HEAD_DIM, HIDDEN_SIZE)
        qkv_weight[:2, 0] = torch.randn(HEAD_DIM, TILE_COUNT) @ position_basis[:TILE_COUNT]


def save_network(network: nn.Module, path: Path) -> None:
    """Write a file that UNETLoader loads as an SD3 model. SD3 has 16 channels, so 13 of them get zero weights."""
    weights = network.state_dict()
    padding = SD3_LATENT_CHANNELS - 3
    weights["x_embedder.proj.weight"] = F.pad(weights["x_embedder.proj.weight"], (0, 0, 0, 0, 0, padding))
    for key in ("final_layer.linear.weight", "final_layer.linear.bias"):
        channels_last = weights[key].unflatten(0, (PATCH_SIZE**2, 3)).movedim(1, -1)
        weights[key] = F.pad(channels_last, (0, padding)).movedim(-1, 1).flatten(0, 1)
    partial_path = path.with_suffix(".part")
    save_file({key: tensor.half().contiguous() for key, tensor in weights.items()}, partial_path, METADATA)
    partial_path.replace(path)
