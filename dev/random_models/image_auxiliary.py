"""The auxiliary models in official templates of the other image families."""

from functools import partial
from typing import Any

import comfy.model_patcher
import comfy.ops
import comfy.sd
import torch
from comfy import model_management, supported_models
from comfy.ldm.anima.lllite import AnimaLLLite

from .auxiliary import AuxiliaryModel
from .builder import load_pipeline, randomize_weights
from .spec import PipelineSpec

_LLLITE_TARGETS = ("self_attn_q_proj", "self_attn_k_proj", "self_attn_v_proj", "cross_attn_q_proj", "mlp_layer1")
_LLLITE_WIDTH = 16
_DEPTH_ANYTHING_3 = PipelineSpec(
    supported_models.DepthAnything3,
    {
        "image_model": "DepthAnything3",
        "backbone_name": "vitl",
        "out_layers": [0, 1, 2, 3],
        "head_dim_in": 32,
        "head_features": 16,
        "head_out_channels": [8, 8, 8, 8],
    },
    tokenizer_class=None,
    encoder_class=None,
    encoders={},
    latent_shape=(),
    host_overrides={
        "comfy.ldm.depth_anything_3.model._BACKBONE_PRESETS": {
            "vitl": {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "use_swiglu_ffn": False}
        }
    },
)


def _build_anima_lllite(spec: PipelineSpec, input_channels: int) -> Any:
    # The constructor reads only the shapes of these weights.
    shapes = {
        "lllite_conditioning1.conv1.weight": (_LLLITE_WIDTH, input_channels),
        "lllite_conditioning1.conv3.weight": (_LLLITE_WIDTH,),
        "lllite_conditioning1.proj.weight": (_LLLITE_WIDTH,),
    }
    for block_index in range(spec.denoiser["num_blocks"]):
        for target in _LLLITE_TARGETS:
            prefix = f"lllite_dit_blocks_{block_index}_{target}"
            shapes[f"{prefix}.down.weight"] = (_LLLITE_WIDTH, spec.denoiser["model_channels"])
            shapes[f"{prefix}.cond_to_film.weight"] = (2 * _LLLITE_WIDTH, _LLLITE_WIDTH)
    state_dict = {name: torch.empty(shape) for name, shape in shapes.items()}
    network = AnimaLLLite(state_dict, metadata=None, operations=comfy.ops.manual_cast)
    randomize_weights(network, seed=4)
    load_device = model_management.get_torch_device()
    return comfy.model_patcher.ModelPatcher(network, load_device, model_management.unet_offload_device())


MODELS: list[AuxiliaryModel] = [
    AuxiliaryModel("ModelPatchLoader", r"^anima-lllite", partial(_build_anima_lllite, input_channels=3)),
    # The fourth input channel is the mask.
    AuxiliaryModel("ModelPatchLoader", r"^anima-lllite-inpainting", partial(_build_anima_lllite, input_channels=4)),
    AuxiliaryModel("LoadDA3Model", r"^depth_anything_3_mono", lambda _spec: load_pipeline(_DEPTH_ANYTHING_3).model),
    # The real one, which has no weights.
    AuxiliaryModel("VAELoader", r"^pixel_space$", lambda _spec: comfy.sd.VAE(sd={"pixel_space_vae": torch.ones(())})),
]
