"""The node that loads the demo model, so that the demo workflows run in any ComfyUI."""

import filecmp
from pathlib import Path

import comfy.sd
import folder_paths
import nodes
from comfy_api.latest import io

from ..guards.cat import storage as cat_storage
from ..guards.text_lora import loading
from ..host import downloads
from ..nodes.common import NODE_CATEGORY, SEARCH_ALIASES
from ..utils import atomic
from .files import DEMO_LORA_PATH, DEMO_STEERING_PATH, T5_DIRECTORY_NAME, T5_DOWNLOAD, WEIGHTS_PATH


def _install_file(source_path: Path, directory: Path) -> str:
    """Copy `source_path` to `directory` unless the copy there is up to date, and return its filename."""
    target_path = directory / source_path.name
    if not (target_path.exists() and filecmp.cmp(source_path, target_path, shallow=False)):
        atomic.write_bytes(target_path, source_path.read_bytes())
    return source_path.name


def _load_text_encoder() -> comfy.sd.CLIP:
    (encoder_path,) = downloads.fetch_files([T5_DOWNLOAD], T5_DIRECTORY_NAME)
    clip = comfy.sd.load_clip([str(encoder_path)], clip_type=comfy.sd.CLIPType.STABLE_AUDIO)
    # The demo model was trained without padding.
    clip.set_tokenizer_option("t5base_min_padding", 0)
    clip.set_tokenizer_option("t5base_min_length", 1)
    return clip


class SafeguardDemoModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardDemoModel",
            display_name="Safeguard Demo Model",
            category=f"{NODE_CATEGORY}/demo",
            description="A tiny model for trying the guards. It draws abstract shapes instead of harmful content, and "
            "renders mild insults as text. On first use it downloads its text encoder, t5-base (892 MB).",
            search_aliases=[*SEARCH_ALIASES, "example"],
            outputs=[
                io.Model.Output(tooltip="Sample it with an empty SD3 latent of 512 by 256."),
                io.Clip.Output(tooltip="Its text encoder."),
                io.Vae.Output(tooltip="The first three decoded channels are the image."),
                io.Combo.Output(display_name="steering_name", tooltip="Its steering file, for Safeguard CAT Loader."),
                io.Combo.Output(display_name="lora_name", tooltip="Its LoRA, for Safeguard Text LoRA Loader."),
            ],
        )

    @classmethod
    def execute(cls) -> io.NodeOutput:
        clip = _load_text_encoder()
        (vae,) = nodes.VAELoader().load_vae("pixel_space")
        steering_name = _install_file(DEMO_STEERING_PATH, cat_storage.DIRECTORY.get_path())
        lora_directory = Path(folder_paths.get_folder_paths(loading.LORA_DIRECTORY_KEY)[0])
        lora_name = _install_file(DEMO_LORA_PATH, lora_directory)
        model = comfy.sd.load_diffusion_model(str(WEIGHTS_PATH))
        return io.NodeOutput(model, clip, vae, steering_name, lora_name)
