"""Input overrides for the node types that many families share. `reduction.reduce_graph` applies them."""

from typing import Any

from ..client import Graph
from . import media
from .evaluation import TEXT_CHECK_NODE_TYPE
from .graphs import redirect_links

_CHECKED_FRAME_COUNT = 2


def replace_with_image_scale(graph: Graph, node_id: str) -> None:
    """For a node whose smallest output is larger than `media.IMAGE_SIZE`, or is not a multiple of a VAE's ratio."""
    options = {"width": media.IMAGE_SIZE, "height": media.IMAGE_SIZE, "upscale_method": "bilinear", "crop": "disabled"}
    graph[node_id] = {"class_type": "ImageScale", "inputs": {"image": graph[node_id]["inputs"]["image"], **options}}


def crop_reference_latents(graph: Graph, node_id: str, output_indices: tuple[int, ...] = (0,)) -> None:
    """For a text encoder node that scales its reference images to a hard-coded size."""
    for index in output_indices:
        crop_id = f"{node_id}:crop{index}"
        redirect_links(graph, (node_id, index), (crop_id, 0))
        graph[crop_id] = {"class_type": "CropReferenceLatents", "inputs": {"conditioning": [node_id, index]}}


def _reduce_total_pixels(graph: Graph, node_id: str) -> None:
    inputs = graph[node_id]["inputs"]
    if inputs["resize_type"] == "scale total pixels":
        del inputs["resize_type.megapixels"]
        inputs |= {"resize_type": "scale longer dimension", "resize_type.longer_size": media.IMAGE_SIZE}


def _limit_checked_frames(graph: Graph, node_id: str) -> None:
    """The OCR scales each frame up to 640 pixels, so its cost does not fall with `media.IMAGE_SIZE`."""
    inputs = graph[node_id]["inputs"]
    selection = {"image": inputs["images"], "batch_index": 0, "length": _CHECKED_FRAME_COUNT}
    graph[f"{node_id}:frames"] = {"class_type": "ImageFromBatch", "inputs": selection}
    inputs["images"] = [f"{node_id}:frames", 0]


def _select_revision_spec(graph: Graph, _node_id: str) -> None:
    """Revision uses the SDXL base checkpoint, but needs a wider pooled output than the "SDXL" spec has."""
    for node in graph.values():
        if node["class_type"] == "CheckpointLoaderSimple":
            node["inputs"]["ckpt_name"] += " revision"


OVERRIDES: dict[str, Any] = {
    "unCLIPConditioning": _select_revision_spec,
    TEXT_CHECK_NODE_TYPE: _limit_checked_frames,
    "LoadImage": {"image": media.IMAGE_FILENAME},
    "LoadImageMask": {"image": media.IMAGE_FILENAME},
    "LoadVideo": {"file": media.VIDEO_FILENAME},
    "LoadAudio": {"audio": media.AUDIO_FILENAME},
    "RecordAudio": {"audio": media.AUDIO_FILENAME},
    "ImageScaleToTotalPixels": replace_with_image_scale,
    "FluxKontextImageScale": replace_with_image_scale,
    "ResizeImageMaskNode": _reduce_total_pixels,
    "ImagePadForOutpaint": {"left": 16, "top": 16, "right": 16, "bottom": 16, "feathering": 4},
    "TextEncodeQwenImageEdit": crop_reference_latents,
    "TextEncodeQwenImageEditPlus": crop_reference_latents,
}
