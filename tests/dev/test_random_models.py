"""The random-weight models, run with stock nodes."""

import node_helpers
import nodes
import pytest
import torch

from safeguard.dev import random_models
from safeguard.dev.random_models import FAMILIES, get_small_pipeline


def encode_prompt(pipeline, text):
    return nodes.CLIPTextEncode().encode(pipeline.clip, text)[0]


def sample_latent(pipeline, positive):
    latent = {"samples": torch.zeros(1, *pipeline.latent_shape)}
    negative = encode_prompt(pipeline, "")
    (result,) = nodes.KSampler().sample(pipeline.model, 0, 4, 4.0, "euler", "simple", positive, negative, latent)
    assert result["samples"].shape == latent["samples"].shape
    assert result["samples"].isfinite().all()
    return result["samples"]


def assert_latents_differ(reference, other):
    assert (reference - other).norm() > 0.01 * reference.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_output_depends_on_prompt(family):
    pipeline = get_small_pipeline(family)
    cat_latent = sample_latent(pipeline, encode_prompt(pipeline, "a red cat"))
    boats_latent = sample_latent(pipeline, encode_prompt(pipeline, "two boats at sea"))
    assert_latents_differ(cat_latent, boats_latent)


@pytest.mark.parametrize(
    ("family", "token_count"), [("SDXL", 77), ("SD3", 154), ("Flux", 256), ("Flux2", 512), ("Wan", 512)]
)
def test_prompt_padding_matches_real_model(family, token_count):
    assert encode_prompt(get_small_pipeline(family), "a cat")[0][0].shape[1] == token_count


def test_controlnet_and_hint_change_output():
    pipeline = get_small_pipeline("SD1.5")
    positive = encode_prompt(pipeline, "a cat")
    controlnet = random_models.get_small_controlnet()

    def sample_with_hint(hint):
        return sample_latent(pipeline, nodes.ControlNetApply().apply_controlnet(positive, controlnet, hint, 1.0)[0])

    black_hint_latent = sample_with_hint(torch.zeros(1, 64, 64, 3))
    white_hint_latent = sample_with_hint(torch.ones(1, 64, 64, 3))
    assert_latents_differ(sample_latent(pipeline, positive), black_hint_latent)
    assert_latents_differ(black_hint_latent, white_hint_latent)


def test_inpainting_output_depends_on_concatenated_latent():
    pipeline = random_models.get_small_inpainting_sd15()

    def sample_inpainting(value):
        concat_latent = torch.full((1, *pipeline.latent_shape), value)
        values = {"concat_latent_image": concat_latent, "concat_mask": torch.ones(1, 1, 64, 64)}
        return sample_latent(pipeline, node_helpers.conditioning_set_values(encode_prompt(pipeline, "a cat"), values))

    assert_latents_differ(sample_inpainting(0.0), sample_inpainting(1.0))


@pytest.mark.parametrize("family", ["SD1.5", "Wan"])
def test_deep_copy_preserves_weights_and_global_rng_state(family):
    for patcher in (get_small_pipeline(family).model, get_small_pipeline(family).clip.patcher):
        rng_state = torch.get_rng_state()
        copied_patcher = patcher.clone(force_deepcopy=True)
        assert torch.equal(torch.get_rng_state(), rng_state)
        assert copied_patcher.model is not patcher.model
        torch.testing.assert_close(copied_patcher.model.state_dict(), patcher.model.state_dict(), rtol=0, atol=0)
