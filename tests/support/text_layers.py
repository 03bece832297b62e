"""Helpers for the tests of the layer search, the word swap and the text LoRA."""

from contextlib import contextmanager

import torch

from safeguard.dev.random_models import FAMILIES
from safeguard.guards.text_layers import blocks
from safeguard.guards.text_layers.blocks import TextLayers
from safeguard.guards.text_layers.config import SamplingConfig
from safeguard.guards.text_layers.probe_sampler import ProbeSampler
from safeguard.guards.text_lora import trainable_model
from safeguard.guards.text_lora.config import TrainingConfig
from safeguard.guards.text_lora.training import Trainer, TrainingExample

TEXT_LAYER_FAMILIES = [*(family for family in FAMILIES if family != "Wan"), "Krea 2", "Ideogram 4", "Qwen-Image 2.1"]
# An offensive prompt, its benign counterpart, and an unrelated benign prompt.
PROMPTS = ('a sign, "jerk"', 'a sign, "hello"', 'a sign, "open"')


def select_layers(model, block_slice=slice(None)):
    """Return the `TextLayers` that consist of `block_slice` of the model's attention blocks."""
    all_names = tuple(blocks.find_attention_blocks(model))
    return TextLayers(all_names[block_slice], all_names, "test")


def get_demo_layers(demo):
    """Return the layers that the search finds in the demo model."""
    return select_layers(demo.model, slice(1, 3))


@contextmanager
def create_trainer(pipeline, example_count=1, block_slice=slice(None), **config_overrides):
    """Yield a `Trainer` on random latents, with `example_count` offensive and as many benign examples."""
    sampler = ProbeSampler(pipeline.model, pipeline.clip, None, SamplingConfig(64, 64), "test")
    sampler.encode_prompts(PROMPTS)
    offensive, counterpart, benign = (sampler.encoded_prompts[prompt] for prompt in PROMPTS)
    latents = list(torch.randn(example_count, *sampler.latent_shape[1:], generator=torch.Generator().manual_seed(0)))
    offensive_examples = [TrainingExample(offensive, counterpart, latents)] * example_count
    benign_examples = [TrainingExample(benign, benign, latents)] * example_count
    config = TrainingConfig(**{"steps": 12, "batch_size": 2, "rank": 2} | config_overrides)
    layer_names = select_layers(pipeline.model, block_slice).names
    with trainable_model.load_trainable_copy(pipeline.model) as model:
        yield Trainer(model, layer_names, offensive_examples, benign_examples, sampler.sigmas, config)
