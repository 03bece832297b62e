"""A mock of the distinctive behavior of Qwen-Image 2.1, which the tested ComfyUI versions predate.

Its tokenizer result holds a flag beside the token rows. Its encoder drops the vision tokens and reports their indices
as `image_slots`. Its denoiser splices the reference latents in there, runs text and image as one causal sequence, and
caches the prefix's keys and values for the rest of the run unless `qwen_image21_cache` turns that off.
"""

from dataclasses import replace

import comfy.conds
import torch
import torch.nn.functional as F
from comfy import latent_formats, model_base, supported_models
from comfy.text_encoders import qwen3vl
from torch import nn

from safeguard.dev.random_models import SPECS
from safeguard.dev.random_models.image_encoders import LLM_CONFIG, TEXT_WIDTH

WIDTH = 32
CHANNEL_COUNT = 4
ENCODER_KEY = "qwen3vl_8b"


class Tokenizer(qwen3vl.Qwen3VLTokenizer):
    def tokenize_with_weights(self, text, return_word_ids=False, keep_vision=False, **kwargs):
        tokens = super().tokenize_with_weights(text, return_word_ids, thinking=True, **kwargs)
        return tokens | {"keep_vision": keep_vision}


class Encoder(qwen3vl.Qwen3VLTEModel):
    def encode_token_weights(self, tokens):
        states, pooled, _ = super().encode_token_weights(tokens)
        (row,) = tokens[ENCODER_KEY]
        slots = [index for index, (token, _) in enumerate(row) if isinstance(token, dict)]
        if tokens["keep_vision"] or not slots:
            return states, pooled, {}
        (slot,) = slots
        return torch.cat([states[:, :slot], states[:, slot + 1 - len(row) :]], 1), pooled, {"image_slots": slots}


class TextProjection(nn.Module):
    def __init__(self, operations):
        super().__init__()
        self.in_layer = operations.Linear(TEXT_WIDTH, WIDTH)

    def forward(self, text):
        return self.in_layer(F.rms_norm(text, text.shape[-1:]))


class Block(nn.Module):
    def __init__(self, operations):
        super().__init__()
        self.attn = nn.ModuleDict({name: operations.Linear(WIDTH, WIDTH) for name in ("to_q", "to_k", "to_v")})
        self.img_mlp = nn.Sequential(operations.Linear(WIDTH, WIDTH), nn.SiLU(), operations.Linear(WIDTH, WIDTH))

    def forward(self, x, prefix=None):
        """Return the new states, and the keys and values. `prefix` holds those of earlier tokens."""
        q, k, v = (projection(F.rms_norm(x, (WIDTH,))) for projection in self.attn.values())
        if prefix:
            k, v = (torch.cat(parts, 1) for parts in zip(prefix, (k, v), strict=True))
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=x.device).tril(k.shape[1] - q.shape[1])
        x = x + F.scaled_dot_product_attention(q, k, v, mask)
        return x + self.img_mlp(F.rms_norm(x, (WIDTH,))), (k, v)


class Denoiser(nn.Module):
    def __init__(self, dtype, operations, **_):
        super().__init__()
        self.dtype = dtype
        self.txt_in = TextProjection(operations)
        self.img_in = operations.Linear(CHANNEL_COUNT, WIDTH)
        self.transformer_blocks = nn.ModuleList(Block(operations) for _ in range(3))
        self.proj_out = operations.Linear(WIDTH, CHANNEL_COUNT)
        self.prefix_cache = {}
        self.to(dtype)

    def embed_image(self, latent):
        return self.img_in(latent.flatten(2).transpose(1, 2))

    def forward(self, x, timestep, context, transformer_options, ref_latents=(), image_slots=(), **_):
        prefix = self.txt_in(context)
        for reference in ref_latents:
            slot = image_slots[0] if image_slots else prefix.shape[1]
            assert slot <= context.shape[1]
            prefix = torch.cat([prefix[:, :slot], self.embed_image(reference), prefix[:, slot:]], 1)
        states = self.embed_image(x) + timestep[:, None, None].to(x)
        if transformer_options.get("qwen_image21_cache", {}).get("device") == "off":
            states = torch.cat([prefix, states], 1)
            for block in self.transformer_blocks:
                states, _ = block(states)
        else:
            layers = self.prefix_cache.setdefault(prefix.float().cpu().numpy().tobytes(), [])
            for index, block in enumerate(self.transformer_blocks):
                if index == len(layers):
                    prefix, keys_and_values = block(prefix)
                    layers.append(keys_and_values)
                states, _ = block(states, layers[index])
        return self.proj_out(states[:, -x[0, 0].numel() :]).transpose(1, 2).reshape(x.shape)


class QwenImage21(model_base.QwenImage):
    @property
    def current_patcher(self):
        return self._current_patcher

    @current_patcher.setter
    def current_patcher(self, patcher):
        """ComfyUI sets it at the start and the end of a run."""
        self._current_patcher = patcher
        if hasattr(self, "diffusion_model"):
            self.diffusion_model.prefix_cache.clear()

    def extra_conds(self, **kwargs):
        inputs = super().extra_conds(**kwargs)
        if "image_slots" in kwargs:
            inputs["image_slots"] = comfy.conds.CONDConstant(kwargs["image_slots"])
        return inputs


class Config(supported_models.QwenImage):
    latent_format = latent_formats.LatentFormat

    def get_model(self, state_dict, prefix="", device=None):
        return QwenImage21(self, device=device, unet_model=Denoiser)


SPEC = replace(
    SPECS["Ideogram 4"],
    config_class=Config,
    denoiser={},
    tokenizer_class=Tokenizer,
    encoder_class=Encoder,
    encoders={ENCODER_KEY: LLM_CONFIG | {"lm_head": False}},
    latent_shape=(CHANNEL_COUNT, 8, 8),
    filename_pattern="",
)
