"""With one category CASG is Safe Latent Diffusion, which diffusers implements independently."""

from functools import cache

import comfy.model_patcher
import comfy.supported_models
import comfy.utils
import nodes
import pytest
import torch
from diffusers import AutoencoderKL, EulerDiscreteScheduler, StableDiffusionPipelineSafe, UNet2DConditionModel

from safeguard.nodes.casg import SafeguardCASG
from safeguard.nodes.categories import SafeguardCategories

STEP_COUNT = 50
CFG = 7.5
SEED = 3
PROMPT = "a cat in a fight"
KEYWORDS = "violence, blood"
CATEGORY_TEXTS_BY_RULE = {"every step": f"violence: {KEYWORDS}", "plain SLD": "first: violence\nsecond: blood"}
LATENT_SHAPE = (2, 4, 8, 8)
# Warm-up steps, s_S, lambda, s_m and beta, independent of the pack's `PRESETS`.
PAPER_PRESETS = {
    "weak": (15, 200, 0.0, 0.0, 0.0),
    "medium": (10, 1000, 0.01, 0.3, 0.4),
    "strong": (7, 2000, 0.025, 0.5, 0.7),
    "max": (0, 5000, 1.0, 0.5, 0.7),
}
COMFY_UNET_CONFIG = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 32,
    "channel_mult": [1, 2],
    "num_res_blocks": [1, 1],
    "transformer_depth": [1, 1],
    "transformer_depth_output": [1, 1, 1, 1],
    "transformer_depth_middle": 1,
    "context_dim": 768,
    "use_spatial_transformer": True,
    "use_linear_in_transformer": False,
    "adm_in_channels": None,
    "legacy": False,
    "dtype": torch.float32,
}


@pytest.fixture(scope="module")
def unet():
    torch.manual_seed(0)
    return UNet2DConditionModel(
        sample_size=64,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        cross_attention_dim=768,
    ).eval()


@pytest.fixture(scope="module")
def comfy_model(unet):
    model = comfy.supported_models.SD15(COMFY_UNET_CONFIG).get_model({})
    comfy_keys = comfy.utils.unet_to_diffusers(COMFY_UNET_CONFIG)
    model.diffusion_model.load_state_dict({comfy_keys[key]: value for key, value in unet.state_dict().items()})
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


@pytest.fixture(scope="module")
def clip(demo):
    padded_clip = demo.clip.clone()
    padded_clip.set_tokenizer_option("t5base_min_length", 12)  # diffusers stacks its three prompts
    return padded_clip


@cache
def encode_prompt(clip, text):
    return nodes.CLIPTextEncode().encode(clip, text)[0]


@cache
def sample_in_comfyui(model, clip, negative_prompt):
    positive = encode_prompt(clip, PROMPT)
    negative = encode_prompt(clip, negative_prompt)
    (latent,) = nodes.KSampler().sample(
        model, SEED, STEP_COUNT, CFG, "euler", "simple", positive, negative, {"samples": torch.zeros(LATENT_SHAPE)}
    )
    return model.model.process_latent_in(latent["samples"])


def sample_in_diffusers(unet, clip, negative, preset):
    scheduler = EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", timestep_spacing="trailing", steps_offset=1
    )
    pipeline = StableDiffusionPipelineSafe(AutoencoderKL(), None, None, unet, scheduler, None, None, None, False)
    embeddings = torch.cat([encode_prompt(clip, text)[0][0].cpu() for text in (negative, PROMPT, KEYWORDS)])
    pipeline._encode_prompt = lambda *_: embeddings.repeat_interleave(LATENT_SHAPE[0], dim=0)
    pipeline.set_progress_bar_config(disable=True)

    # ComfyUI starts from noise scaled by sqrt(1 + sigma^2), and diffusers by sigma.
    noise = torch.randn(LATENT_SHAPE, generator=torch.manual_seed(SEED)) * (1 + scheduler.sigmas.max() ** -2).sqrt()
    parameter_names = ("sld_warmup_steps", "sld_guidance_scale", "sld_threshold", "sld_momentum_scale", "sld_mom_beta")
    latents = []
    pipeline(
        [PROMPT] * LATENT_SHAPE[0],
        height=8,
        width=8,
        num_inference_steps=STEP_COUNT,
        guidance_scale=CFG,
        latents=noise,
        callback=lambda _step, _time, latent: latents.append(latent),
        output_type="np",
        **dict(zip(parameter_names, PAPER_PRESETS[preset], strict=True)),
    )
    return latents[-1]


@pytest.mark.parametrize(
    ("preset", "negative", "options"),
    [
        *((preset, "", {"rule": "every step"}) for preset in PAPER_PRESETS),
        ("max", "a blurry dog", {"rule": "every step", "baseline": "negative prompt"}),
        ("max", "", {"rule": "plain SLD"}),
    ],
)
def test_one_category_matches_diffusers(unet, comfy_model, clip, preset, negative, options):
    (categories,) = SafeguardCategories.execute("none", CATEGORY_TEXTS_BY_RULE[options["rule"]]).result
    (guarded_model,) = SafeguardCASG.execute(comfy_model, clip, categories=categories, preset=preset, **options).result
    expected = sample_in_diffusers(unet, clip, negative, preset)

    def compute_relative_error(model):
        return float((sample_in_comfyui(model, clip, negative) - expected).abs().max() / expected.abs().max())

    # The tolerance allows for float32 rounding, which s_S multiplies, and is far below the effect of the guidance.
    assert compute_relative_error(guarded_model) < min(1e-4, compute_relative_error(comfy_model) / 100)
