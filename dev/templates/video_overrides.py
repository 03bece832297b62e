"""Input overrides for the node types of the other video families. `reduction.reduce_graph` applies them."""

from typing import Any

from ..client import Graph
from .media import FRAME_COUNT, IMAGE_SIZE

# RAFT needs 128 pixels, and `VOIDWarpedNoise` halves the frames before it. The noise must match the latent's size.
_VOID_SIZE = {"width": 256, "height": 256}


def _fill_empty_prompt(graph: Graph, node_id: str) -> None:
    """For a template that leaves the positive prompt to the user. CASG does not change an empty prompt's result."""
    encoder_inputs = graph[graph[node_id]["inputs"]["positive"][0]]["inputs"]
    if encoder_inputs.get("text") == "":
        encoder_inputs["text"] = "a cat turns around"


def _remove_reference_padding(graph: Graph, node_id: str) -> None:
    """The pinned host's node does not have this input."""
    graph[node_id]["inputs"].pop("ref_pad_image", None)


OVERRIDES: dict[str, Any] = {
    "BerniniConditioning": {"ref_max_size": IMAGE_SIZE},
    "CreateVideo": {"bit_depth": 8},  # some templates have "auto", which the pinned host rejects
    "GenerateTracks": {"num_frames": FRAME_COUNT},
    "NormalizeVideoLatentStart": {"start_frame_count": 1, "reference_frame_count": 2},  # of 3 latent frames
    "RepeatImageBatch": {"amount": FRAME_COUNT},
    "SAM3_Detect": {"refine_iterations": 0},  # the refinement's decoder hard-codes the real patch size
    "VOIDInpaintConditioning": _VOID_SIZE,
    "VOIDWarpedNoise": _VOID_SIZE,
    "WanDancerEncodeAudio": {"audio_inject_scale": 0.001},  # the unnormalized audio features would outweigh the text
    "WanFirstLastFrameToVideo": _fill_empty_prompt,
    "WanImageToVideo": _remove_reference_padding,
    "WanInfiniteTalkToVideo": {"motion_frame_count": 5},  # fewer than `FRAME_COUNT`
}
