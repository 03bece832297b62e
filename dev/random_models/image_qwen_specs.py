"""Image families whose language model is a Qwen."""

from functools import partial
from typing import Any

from comfy import supported_models
from comfy.ldm.anima.model import LLMAdapter
from comfy.text_encoders import anima, boogu, hidream_o1, ideogram4, joyimage, kandinsky5, krea2, mage_flow, omnigen2

from .image_encoders import LLM_CONFIG, QWEN3_VISION_CONFIG, QWEN3_VL_OVERRIDES, TEXT_WIDTH
from .spec import PipelineSpec, build_clip_config
from .vision_towers import QWEN25_VL_OVERRIDES


def _amplify_cross_attention(denoiser: Any) -> None:
    """Anima pads the context to 512 tokens with zeros, which take nearly all of an untrained model's attention."""
    for block in denoiser.blocks:
        block.cross_attn.v_proj.weight.mul_(32)


_QWEN3_VL_8B = {"qwen3vl_8b": LLM_CONFIG | {"lm_head": False}}
_OMNIGEN2 = {
    "hidden_size": 64,
    "num_layers": 2,
    "num_refiner_layers": 1,
    "num_attention_heads": 2,
    "num_kv_heads": 1,
    "multiple_of": 32,
    "axes_dim_rope": [8, 12, 12],
    "timestep_scale": 1000.0,
}

SPECS = {
    "Krea 2": PipelineSpec(
        supported_models.Krea2,
        {
            "image_model": "krea2",
            "features": 64,
            "heads": 2,
            "kvheads": 1,
            "multiplier": 2,
            "layers": 2,
            "txtlayers": 12,
            "txtdim": TEXT_WIDTH,
            "txtheads": 2,
            "txtkvheads": 2,
        },
        krea2.Krea2Tokenizer,
        krea2.Krea2TEModel,
        {"qwen3vl_4b": LLM_CONFIG | {"num_hidden_layers": 13}},
        (16, 1, 8, 8),
        # As many tapped layers as the real encoder has, which taps every third of 36.
        host_overrides=QWEN3_VL_OVERRIDES | {"comfy.text_encoders.krea2.KREA2_TAP_LAYERS": list(range(1, 13))},
        filename_pattern=r"^krea2",
    ),
    "Ideogram 4": PipelineSpec(
        supported_models.Ideogram4,
        {
            "image_model": "ideogram4",
            "num_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 32,
            "intermediate_size": 128,
            "adaln_dim": 32,
            "llm_features_dim": 13 * TEXT_WIDTH,
            "mrope_section": [4, 3, 3],
        },
        ideogram4.Ideogram4Qwen3VLTokenizer,
        ideogram4.Ideogram4Qwen3VLTEModel,
        {"qwen3vl_8b": LLM_CONFIG | {"num_hidden_layers": 13, "lm_head": False}},
        (128, 4, 4),
        host_overrides=QWEN3_VL_OVERRIDES
        | {
            "comfy.text_encoders.ideogram4.IDEOGRAM4_TAP_LAYERS": list(range(1, 14)),
            "comfy.supported_models.Ideogram4.unet_extra_config": {},
        },
        filename_pattern=r"^ideogram4",
    ),
    "Anima": PipelineSpec(
        supported_models.Anima,
        {
            "image_model": "anima",
            "max_img_h": 240,
            "max_img_w": 240,
            "max_frames": 128,
            "in_channels": 16,
            "out_channels": 16,
            "patch_spatial": 2,
            "patch_temporal": 1,
            "model_channels": 64,
            "num_blocks": 2,
            "num_heads": 2,
            "crossattn_emb_channels": TEXT_WIDTH,
            "pos_emb_cls": "rope3d",
            "pos_emb_learnable": True,
            "use_adaln_lora": True,
            "adaln_lora_dim": 16,
            "rope_h_extrapolation_ratio": 4.0,
            "rope_w_extrapolation_ratio": 4.0,
            "rope_enable_fps_modulation": False,
        },
        anima.AnimaTokenizer,
        anima.AnimaTEModel,
        {"qwen3_06b": LLM_CONFIG},
        (16, 1, 8, 8),
        host_overrides={
            "comfy.ldm.anima.model.LLMAdapter": partial(
                LLMAdapter,
                source_dim=TEXT_WIDTH,
                target_dim=TEXT_WIDTH,
                model_dim=TEXT_WIDTH,
                num_layers=2,
                num_heads=2,
            )
        },
        initialize_buffers=_amplify_cross_attention,
        filename_pattern=r"^anima-",
    ),
    # The language model is the denoiser, and the text encoder only outputs token ids.
    "HiDream-O1": PipelineSpec(
        supported_models.HiDreamO1,
        {
            "image_model": "hidream_o1",
            "text_config_overrides": LLM_CONFIG | {"num_hidden_layers": 2},
            "vision_config_overrides": QWEN3_VISION_CONFIG,
        },
        hidream_o1.HiDreamO1Tokenizer,
        hidream_o1.HiDreamO1TE,
        {},
        (3, 64, 64),
        filename_pattern=r"^hidream_o1",
    ),
    "JoyImage": PipelineSpec(
        supported_models.JoyImage,
        {
            "image_model": "joyimage",
            "hidden_size": 64,
            "num_attention_heads": 2,
            "num_layers": 2,
            "text_dim": TEXT_WIDTH,
            "rope_dim_list": [8, 12, 12],
            "theta": 10000,
        },
        joyimage.JoyImageTokenizer,
        joyimage.JoyImageTEModel,
        _QWEN3_VL_8B,
        (16, 1, 8, 8),
        host_overrides=QWEN3_VL_OVERRIDES | {"comfy.supported_models.JoyImage.unet_extra_config": {}},
        filename_pattern=r"^joyai_image",
    ),
    "Mage Flow": PipelineSpec(
        supported_models.MageFlow,
        {
            "image_model": "mage_flow",
            "num_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 32,
            "axes_dims_rope": (8, 12, 12),
            "joint_attention_dim": TEXT_WIDTH,
        },
        mage_flow.MageFlowTokenizer,
        mage_flow.MageFlowTEModel,
        {"qwen3vl_4b": LLM_CONFIG},
        (128, 4, 4),
        host_overrides=QWEN3_VL_OVERRIDES,
        filename_pattern=r"^mage_flow_(?!vae)",
    ),
    "Kandinsky 5 Image": PipelineSpec(
        supported_models.Kandinsky5Image,
        {
            "image_model": "kandinsky5",
            "in_text_dim": TEXT_WIDTH,
            "in_text_dim2": 16,
            "time_dim": 32,
            "model_dim": 64,
            "ff_dim": 128,
            "visual_embed_dim": 64,
            "num_text_blocks": 1,
            "num_visual_blocks": 2,
            "axes_dims": (8, 12, 12),
            "rope_scale_factor": (1.0, 1.0, 1.0),
        },
        kandinsky5.Kandinsky5TokenizerImage,
        kandinsky5.Kandinsky5TEModel,
        {"qwen25_7b": LLM_CONFIG, "clip_l": build_clip_config(16)},
        (16, 8, 8),
        host_overrides=QWEN25_VL_OVERRIDES,
        filename_pattern=r"^kandinsky5lite_t2i",
    ),
    "OmniGen2": PipelineSpec(
        supported_models.Omnigen2,
        _OMNIGEN2 | {"image_model": "omnigen2", "text_feat_dim": TEXT_WIDTH},
        omnigen2.Omnigen2Tokenizer,
        omnigen2.Omnigen2Model,
        {"qwen25_3b": LLM_CONFIG},
        (16, 8, 8),
        filename_pattern=r"^omnigen2",
    ),
    "Boogu": PipelineSpec(
        supported_models.Boogu,
        _OMNIGEN2 | {"image_model": "boogu", "instruction_feat_dim": TEXT_WIDTH, "num_double_stream_layers": 1},
        boogu.BooguTokenizer,
        boogu.BooguTEModel,
        _QWEN3_VL_8B,
        (16, 8, 8),
        host_overrides=QWEN3_VL_OVERRIDES,
        filename_pattern=r"^boogu_image",
    ),
}
