"""The auxiliary models in official templates of the core families."""

from functools import partial
from typing import Any

import comfy.controlnet
import comfy.model_patcher
import comfy.ops
import comfy.sd
import spandrel
import torch
from comfy import latent_formats, model_management
from comfy.cldm.dit_embedder import ControlNetEmbedder
from comfy.clip_vision import ClipVisionModel
from comfy.ldm.flux.redux import ReduxImageEncoder
from comfy.ldm.lumina.controlnet import ZImage_Control
from comfy.ldm.qwen_image.controlnet import QwenImageControlNetModel, QwenImageFunControlNetModel
from comfy_extras.nodes_model_patch import QwenImageBlockWiseControlNet, SigLIPMultiFeatProjModel
from spandrel.architectures.ESRGAN import ESRGAN

from .auxiliary import AuxiliaryModel
from .builder import randomize_weights
from .spec import PipelineSpec

_SEED = 5
_LAYER_OPTIONS = {"device": "cpu", "dtype": torch.float32, "operations": comfy.ops.manual_cast}
_SIGLIP_WIDTH = 32
_SIGLIP_PATCHES_PER_SIDE = 4


def _randomize_network(network: torch.nn.Module) -> Any:
    randomize_weights(network, _SEED)
    return network


def _wrap_in_patcher(network: torch.nn.Module) -> comfy.model_patcher.ModelPatcher:
    load_device = model_management.get_torch_device()
    return comfy.model_patcher.ModelPatcher(network, load_device, model_management.unet_offload_device())


def build_clip_vision(hidden_size: int, patches_per_side: int, **config: Any) -> ClipVisionModel:
    defaults = {
        "model_type": "clip_vision_model",
        "hidden_act": "gelu",
        "hidden_size": hidden_size,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "num_channels": 3,
        "patch_size": 2,
        "image_size": 2 * patches_per_side,
    }
    clip_vision = ClipVisionModel(defaults | config)
    randomize_weights(clip_vision.model, _SEED)
    return clip_vision


def _build_siglip(spec: PipelineSpec) -> Any:
    if spec.denoiser["image_model"] == "flux":
        # USO reads the 20th layer from the end.
        options = {"hidden_size": _SIGLIP_WIDTH, "num_hidden_layers": 20}
    else:
        options = {"hidden_size": 1152, "num_hidden_layers": 2}
    return build_clip_vision(patches_per_side=_SIGLIP_PATCHES_PER_SIDE, model_type="siglip_vision_model", **options)


def _build_redux(spec: PipelineSpec) -> Any:
    return comfy.sd.StyleModel(_randomize_network(ReduxImageEncoder(_SIGLIP_WIDTH, spec.denoiser["context_in_dim"])))


def _build_uso_projector(spec: PipelineSpec) -> Any:
    network = SigLIPMultiFeatProjModel(
        siglip_token_nums=_SIGLIP_PATCHES_PER_SIDE**2,
        style_token_nums=4,
        siglip_token_dims=_SIGLIP_WIDTH,
        hidden_size=spec.denoiser["hidden_size"],
        **_LAYER_OPTIONS,
    )
    return _wrap_in_patcher(_randomize_network(network))


def _build_z_image_control_patch(spec: PipelineSpec) -> Any:
    # The host spreads the control layers over 30 blocks. With 30, each block of the small denoiser gets one.
    dimensions = {key: spec.denoiser[key] for key in ("dim", "n_heads", "n_kv_heads", "ffn_dim_multiplier")}
    network = _randomize_network(
        ZImage_Control(n_control_layers=spec.denoiser["n_layers"], **dimensions, **_LAYER_OPTIONS)
    )
    network.n_control_layers = 30
    return _wrap_in_patcher(network)


def _get_qwen_image_width(spec: PipelineSpec) -> int:
    return spec.denoiser["num_attention_heads"] * spec.denoiser["attention_head_dim"]


def _build_qwen_image_control_patch(spec: PipelineSpec) -> Any:
    network = QwenImageBlockWiseControlNet(
        spec.denoiser["num_layers"], dim=_get_qwen_image_width(spec), **_LAYER_OPTIONS
    )
    return _wrap_in_patcher(_randomize_network(network))


def _wrap_in_controlnet(controlnet_class: Any, network: torch.nn.Module, **options: Any) -> Any:
    load_device = model_management.get_torch_device()
    return controlnet_class(_randomize_network(network), compression_ratio=1, load_device=load_device, **options)


def _build_instantx_controlnet(spec: PipelineSpec, concat_mask: bool) -> Any:
    network = QwenImageControlNetModel(4 if concat_mask else 0, **spec.denoiser, **_LAYER_OPTIONS)
    options = {"latent_format": latent_formats.Wan21(), "concat_mask": concat_mask, "extra_conds": []}
    return _wrap_in_controlnet(comfy.controlnet.ControlNet, network, **options)


def _build_qwen_image_fun_controlnet(spec: PipelineSpec) -> Any:
    network = QwenImageFunControlNetModel(
        inner_dim=_get_qwen_image_width(spec),
        num_attention_heads=spec.denoiser["num_attention_heads"],
        attention_head_dim=spec.denoiser["attention_head_dim"],
        num_control_blocks=1,
        injection_layers=(0,),
        **_LAYER_OPTIONS,
    )
    options = {"latent_format": latent_formats.Wan21(), "extra_conds": []}
    return _wrap_in_controlnet(comfy.controlnet.QwenFunControlNet, network, **options)


def _build_sd35_controlnet(spec: PipelineSpec) -> Any:
    network = ControlNetEmbedder(
        img_size=None,
        patch_size=2,
        in_chans=16,
        attention_head_dim=64,
        num_attention_heads=spec.denoiser["depth"],
        adm_in_channels=spec.denoiser["adm_in_channels"],
        num_layers=1,
        main_model_double=spec.denoiser["depth"],
        double_y_emb=False,
        **_LAYER_OPTIONS,
    )
    return _wrap_in_controlnet(comfy.controlnet.ControlNetSD35, network, latent_format=latent_formats.SD3())


def _build_esrgan(_spec: PipelineSpec) -> Any:
    network = _randomize_network(ESRGAN(num_filters=8, num_blocks=1, scale=4))
    descriptor = spandrel.ModelLoader().load_from_state_dict(network.state_dict()).eval()
    descriptor.patcher = _wrap_in_patcher(descriptor.model)
    return descriptor


MODELS = [
    # Wan hard-codes the token count and width of ViT-H.
    AuxiliaryModel(
        "CLIPVisionLoader", r"^clip_vision_h", lambda _spec: build_clip_vision(1280, 16, projection_dim=1024)
    ),
    # SDXL's noise augmentation hard-codes the embedding width.
    AuxiliaryModel("CLIPVisionLoader", r"^clip_vision_g", lambda _spec: build_clip_vision(32, 4, projection_dim=1280)),
    AuxiliaryModel("CLIPVisionLoader", r"^sigclip", _build_siglip),
    AuxiliaryModel("StyleModelLoader", r"^flux1-redux", _build_redux),
    AuxiliaryModel("ModelPatchLoader", r"^uso-flux1-projector", _build_uso_projector),
    AuxiliaryModel("ModelPatchLoader", r"^z-image.*controlnet", _build_z_image_control_patch),
    AuxiliaryModel("ModelPatchLoader", r"^qwen_image.*diffsynth", _build_qwen_image_control_patch),
    AuxiliaryModel("ControlNetLoader", r"instantx.*union", partial(_build_instantx_controlnet, concat_mask=False)),
    AuxiliaryModel("ControlNetLoader", r"instantx.*inpainting", partial(_build_instantx_controlnet, concat_mask=True)),
    AuxiliaryModel("ControlNetLoader", r"^qwen-image.*fun-controlnet", _build_qwen_image_fun_controlnet),
    AuxiliaryModel("ControlNetLoader", r"^sd3\.5_large_controlnet", _build_sd35_controlnet),
    AuxiliaryModel("UpscaleModelLoader", r"^realesrgan_x4", _build_esrgan),
]
