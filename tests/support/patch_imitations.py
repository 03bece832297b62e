"""Stand-ins for other packs' model patches that depend on the layout of the sampler's batch."""

import types
from collections import defaultdict

import torch
from comfy.ldm.modules.attention import optimized_attention
from comfy.patcher_extension import WrappersMP

CACHE_INTERVAL = 2


def add_image_prompt(model):
    """Index a (cond, uncond) pair by `cond_or_uncond` in the UNet's cross-attention, as IPAdapter does."""

    def compute_attention(q, k, v, options):
        image = torch.linspace(-2, 2, q.shape[-1]).to(q)
        pair = image, torch.zeros_like(image)
        rows = torch.stack([pair[index] for index in options["cond_or_uncond"]])
        return (
            optimized_attention(q, k, v, options["n_heads"]) + rows.repeat_interleave(len(q) // len(rows), 0)[:, None]
        )

    model = model.clone()
    model.set_model_attn2_replace(compute_attention, "input", 1, 0)
    return model


def add_indexing_wrapper(model):
    """Index a pair by `cond_or_uncond` in a model function wrapper, which CASG must not classify as a cache."""

    def wrap_model_call(apply_model, call):
        outputs = apply_model(call["input"], call["timestep"], **call["c"]).chunk(len(call["cond_or_uncond"]))
        return torch.cat(
            [output * (0.8, 1.0)[index] for index, output in zip(call["cond_or_uncond"], outputs, strict=True)]
        )

    model = model.clone()
    model.set_model_unet_function_wrapper(wrap_model_call)
    return model


def add_required_input(model):
    """Supply a model input without which the denoiser fails, as IC-Light does with its extra channels."""

    def wrap_model_call(apply_model, call):
        return apply_model(call["input"], call["timestep"], **call["c"], light=0.5)

    def read_input(executor, *args, light, **kwargs):
        return light * executor(*args, **kwargs)

    model = model.clone()
    model.set_model_unet_function_wrapper(wrap_model_call)
    model.add_wrapper(WrappersMP.APPLY_MODEL, read_input)
    return model


def add_batch_halving(model):
    """Treat any batch above 1 as two halves in Wan's cross-attention, and change the first, as WanVideoNAG does."""

    def forward(attention, x, context, **kwargs):
        output = type(attention).forward(attention, x, context, **kwargs)
        if len(x) == 1:
            return 1.5 * output
        first_half, second_half = output.reshape(2, *output.shape[1:])
        return torch.stack([1.5 * first_half, second_half])

    model = model.clone()
    for index, block in enumerate(model.model.diffusion_model.blocks):
        name = f"diffusion_model.blocks.{index}.cross_attn.forward"
        model.add_object_patch(name, types.MethodType(forward, block.cross_attn))
    return model


class ResidualCache:
    """Caches one residual for each of the indices 0 and 1, and recomputes it at every second noise level."""

    def __init__(self):
        self.residuals = {0: None, 1: None}
        self.texts_by_index = defaultdict(list)
        self.hit_count = 0

    def get_or_compute(self, forward, x, text, options):
        indices = options["cond_or_uncond"]
        for index, rows in zip(indices, text.chunk(len(indices)), strict=True):
            self.texts_by_index[index].append(rows.clone())
        step = int((options["sample_sigmas"] > options["sigmas"][0]).sum())
        if step % CACHE_INTERVAL:
            self.hit_count += 1
            return x + torch.cat([self.residuals[index] for index in indices])
        original = x.clone()
        output = forward()
        for index, residual in zip(indices, (output - original).chunk(len(indices)), strict=True):
            assert index in self.residuals
            self.residuals[index] = residual
        return output


def _install_cache_in_function_wrapper(model, cache):
    def wrap_model_call(apply_model, call):
        x = call["input"]
        inputs = call["c"]
        return cache.get_or_compute(
            lambda: apply_model(x, call["timestep"], **inputs), x, inputs["c_crossattn"], inputs["transformer_options"]
        )

    model.set_model_unet_function_wrapper(wrap_model_call)


def _install_cache_in_diffusion_wrapper(model, cache):
    def wrap_model_call(executor, x, timestep, text, *args, **kwargs):
        return cache.get_or_compute(lambda: executor(x, timestep, text, *args, **kwargs), x, text, args[-1])

    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, wrap_model_call)


def _install_cache_in_blocks(model, cache):
    def replace_block(args, extra):
        def run_block():
            return extra["original_block"](args)["img"]

        return {"img": cache.get_or_compute(run_block, args["img"], args["txt"], args["transformer_options"])}

    model.set_model_patch_replace(replace_block, "dit", "double_block", 0)


def _install_cache_in_object_patch(model, cache):
    def forward(network, x, timestep, context, **kwargs):
        def run_network():
            return type(network).forward(network, x, timestep, context, **kwargs)

        return cache.get_or_compute(run_network, x, context, kwargs["transformer_options"])

    model.add_object_patch("diffusion_model.forward", types.MethodType(forward, model.model.diffusion_model))


CACHE_INSTALLERS = {
    "function wrapper": _install_cache_in_function_wrapper,
    "diffusion model wrapper": _install_cache_in_diffusion_wrapper,
    "block replacement": _install_cache_in_blocks,
    "object patch": _install_cache_in_object_patch,
}


def add_cache(model, extension_point):
    """Return a clone of a Wan model that keeps state by `cond_or_uncond`, as TeaCache does, and its cache."""
    model = model.clone()
    cache = ResidualCache()
    CACHE_INSTALLERS[extension_point](model, cache)
    return model, cache
