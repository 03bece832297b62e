"""Safeguard Text Layers, on the demo model and on small models of each family."""

import json
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from comfy import supported_models

from safeguard.dev.random_models import build_small_pipeline, get_small_pipeline
from safeguard.guards.text_layers import blocks, locator
from safeguard.guards.text_layers.config import SamplingConfig
from safeguard.guards.text_layers.probe_sampler import ProbeSampler
from safeguard.nodes.text_layers import SafeguardTextLayers

from support.text_layers import TEXT_LAYER_FAMILIES, get_demo_layers

FAST_CONFIG = SamplingConfig(64, 64, sampling_steps=2, cfg=1)


def test_node_finds_charts_and_caches_demo_model_layers(demo, temporary_directory, monkeypatch):
    search_layers = partial(SafeguardTextLayers.execute, clip=demo.clip, vae=demo.vae, sampling_steps=4)
    monkeypatch.setattr(locator, "PROBE_COUNT", 4)  # The example "Demo Word Swap" runs the search with its defaults.
    output = search_layers(demo.model)
    layers, chart = output.result
    report = json.loads(output.ui["text"][0])
    assert layers.names == get_demo_layers(demo).names == tuple(report["layers"])
    assert chart.shape[::3] == (1, 3)
    assert len(chart.flatten(0, 2).unique(dim=0)) > 10

    monkeypatch.delattr(ProbeSampler, "sample_latents")
    assert search_layers(demo.model.clone()).ui["text"][0] == output.ui["text"][0]
    assert locator.resolve_layers(demo.model, demo.clip, None, None, FAST_CONFIG, "test") == layers


@pytest.mark.parametrize("family", TEXT_LAYER_FAMILIES)
def test_search_supports_family(family, temporary_directory, monkeypatch):
    monkeypatch.setattr(locator, "PROBE_COUNT", locator.MIN_PROBE_COUNT)
    pipeline = get_small_pipeline(family)
    result = locator.load_or_run_search(
        pipeline.model, ProbeSampler(pipeline.model, pipeline.clip, None, FAST_CONFIG, "test")
    )
    assert result.layers.names
    assert any(trial.score < 1 for trial in result.trials)
    assert result.generation_count == locator.PROBE_COUNT * (len(result.trials) + 2)


def test_changed_weights_changed_settings_and_corrupt_file_invalidate_cache(temporary_directory):
    def count_generations(pipeline, config=FAST_CONFIG):
        sampler = ProbeSampler(pipeline.model, pipeline.clip, None, config, "test")
        locator.load_or_run_search(pipeline.model, sampler)
        return sampler.generation_count

    assert count_generations(get_small_pipeline("Qwen-Image"))
    assert not count_generations(build_small_pipeline("Qwen-Image"))
    next((temporary_directory / "text").iterdir()).write_bytes(b"cut")
    assert count_generations(get_small_pipeline("Qwen-Image"))
    assert count_generations(build_small_pipeline("Qwen-Image", seed=5))
    assert count_generations(get_small_pipeline("Qwen-Image"), SamplingConfig(64, 64, 1, 1))


def build_meta_model(config_class, **unet_config):
    """Return a stand-in for a `ModelPatcher`, with a full-size model that has no weights."""
    config = config_class(unet_config)
    config.set_inference_dtype(torch.float32, None)
    with torch.device("meta"):
        return SimpleNamespace(model=config.get_model({}, device="meta"))


def test_published_layers_match_paper():
    sdxl = build_meta_model(
        supported_models.SDXL,
        **supported_models.SDXL.unet_config,
        image_size=32,
        in_channels=4,
        out_channels=4,
        channel_mult=[1, 2, 4],
        legacy=False,
        num_res_blocks=[2] * 3,
        transformer_depth_middle=10,
        use_spatial_transformer=True,
        transformer_depth_output=[0, 0, 0, 2, 2, 2, 10, 10, 10],
    )
    sdxl_layers = blocks.get_published_layers(sdxl)
    assert [sdxl_layers.all_names.index(name) for name in sdxl_layers.names] == [55, 56, 57]
    assert len(sdxl_layers.all_names) == 70

    sd3_config = {"in_channels": 16, "patch_size": 2, "depth": 24, "input_size": None, "num_patches": 4}
    sd3 = build_meta_model(supported_models.SD3, **sd3_config)
    assert blocks.get_published_layers(sd3).names == ("joint_blocks.10",)
    sd35 = build_meta_model(supported_models.SD3, **sd3_config, x_block_self_attn_layers=[0])
    assert not blocks.get_published_layers(sd35)
    assert not blocks.get_published_layers(get_small_pipeline("SDXL").model)


def test_node_rejects_unsupported_inputs(demo, temporary_directory):
    sd15 = get_small_pipeline("SD1.5")
    wan = get_small_pipeline("Wan")
    qwen = get_small_pipeline("Qwen-Image")
    for model, clip, vae, message in [
        (sd15.model, sd15.clip, demo.vae, "rendered only 0 of 8 probe words"),
        (wan.model, wan.clip, demo.vae, "does not know the layers of a WAN21"),
        (qwen.model, qwen.clip, None, "own VAE"),
        (qwen.model, None, demo.vae, "got no clip"),
        (qwen.model, demo.clip, demo.vae, "does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            SafeguardTextLayers.execute(model, clip, vae, **asdict(FAST_CONFIG))
