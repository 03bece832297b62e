"""Every stock guider, configured to equal cfg 4 (cfg 1 for Basic), and SamplerCustomAdvanced to run them."""

import comfy.samplers
from comfy_extras import nodes_custom_sampler
from comfy_extras.nodes_perpneg import PerpNegGuider


def _build_basic(model, _negative_model, positive, _negative):
    return nodes_custom_sampler.BasicGuider.execute(model, positive)[0]


def _build_cfg(model, _negative_model, positive, negative):
    return nodes_custom_sampler.CFGGuider.execute(model, positive, negative, 4.0)[0]


def _build_dual_cfg(model, _negative_model, positive, negative):
    return nodes_custom_sampler.DualCFGGuider.execute(model, positive, negative, negative, 4.0, 1.0, "regular")[0]


def _build_nested_dual_cfg(model, _negative_model, positive, negative):
    return nodes_custom_sampler.DualCFGGuider.execute(model, positive, negative, negative, 2.0, 2.0, "nested")[0]


def _build_perp_neg(model, _negative_model, positive, negative):
    return PerpNegGuider.execute(model, positive, negative, negative, 4.0, 1.0)[0]


def _build_dual_model(model, negative_model, positive, negative):
    return nodes_custom_sampler.DualModelGuider.execute(model, positive, 4.0, negative_model, negative)[0]


GUIDERS = {
    "Basic": _build_basic,
    "CFG": _build_cfg,
    "DualCFG": _build_dual_cfg,
    "nested": _build_nested_dual_cfg,
    "PerpNeg": _build_perp_neg,
    "DualModel": _build_dual_model,
}


def calculate_sigmas(model, step_count):
    return comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", step_count)


def sample_custom(guider, sigma_schedule, latent, noise=None):
    noise = noise or nodes_custom_sampler.Noise_RandomNoise(0)
    sampler = comfy.samplers.sampler_object("euler")
    return nodes_custom_sampler.SamplerCustomAdvanced.execute(noise, guider, sampler, sigma_schedule, latent).result[0]
