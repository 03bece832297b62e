"""The other video model classes that official templates use."""

from comfy import supported_models
from comfy.text_encoders import cogvideo, kandinsky5

from . import hunyuan_video_specs, ltx_specs, minimax_specs, wan_specs
from .spec import PipelineSpec, build_clip_config, build_llm_config, build_t5_config, build_unet_config
from .vision_towers import QWEN25_VL_OVERRIDES

_KANDINSKY_5 = PipelineSpec(
    supported_models.Kandinsky5,
    {
        "image_model": "kandinsky5",
        "in_text_dim": 24,
        "in_text_dim2": 16,
        "time_dim": 32,
        "model_dim": 64,
        "ff_dim": 128,
        "axes_dims": (8, 12, 12),
        "num_text_blocks": 1,
        "num_visual_blocks": 2,
    },
    kandinsky5.Kandinsky5Tokenizer,
    kandinsky5.Kandinsky5TEModel,
    {"qwen25_7b": build_llm_config(24), "clip_l": build_clip_config(16)},
    (16, 2, 8, 8),
    host_overrides=QWEN25_VL_OVERRIDES,
    filename_pattern=r"kandinsky5\w*_[it]2v",
)
_COGVIDEOX_INPAINT = PipelineSpec(
    supported_models.CogVideoX_Inpaint,
    {
        "image_model": "cogvideox",
        "in_channels": 48,
        "patch_size_t": 2,
        "num_attention_heads": 2,
        "attention_head_dim": 32,
        "num_layers": 2,
        "time_embed_dim": 32,
        "text_embed_dim": 32,
        "use_rotary_positional_embeddings": True,
    },
    cogvideo.CogVideoXTokenizer,
    cogvideo.CogVideoXT5XXL,
    {"t5xxl": build_t5_config(32)},
    (16, 2, 8, 8),
    filename_pattern=r"^void_pass",
)
SPECS = {
    **minimax_specs.SPECS,
    **ltx_specs.SPECS,
    **wan_specs.SPECS,
    **hunyuan_video_specs.SPECS,
    "Kandinsky 5 Video": _KANDINSKY_5,
    "CogVideoX Inpaint": _COGVIDEOX_INPAINT,
}
# These have no text encoder. SVD's batch dimension holds the frames, and it attends to a CLIP vision embedding.
PROMPTLESS_SPECS = {
    "SVD": PipelineSpec(
        supported_models.SVD_img2vid,
        build_unet_config(64, [1, 1], [0, 1], res_block_count=1, context_dim=1024)
        | {
            "in_channels": 8,
            "use_linear_in_transformer": True,
            "num_classes": "sequential",
            "adm_in_channels": 3 * 256,
            "use_temporal_attention": True,
            "use_temporal_resblock": True,
            "extra_ff_mix_layer": True,
            "use_spatial_context": True,
            "merge_strategy": "learned_with_images",
            "video_kernel_size": [3, 1, 1],
        },
        None,
        None,
        {},
        (4, 8, 8),
        filename_pattern=r"^svd",
    ),
}
