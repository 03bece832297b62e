"""The cancellation test for CASG on small random models.

Random weights generate no recognizable content, so the tests check an identity. If the prompt equals the category's
text, then p = h, and a rule that subtracts all of d = h - u must produce exactly the empty prompt's latent. This
fails if a category is evaluated with other model inputs than the prompt, or if the correction has the wrong scale.
"""

import nodes

from safeguard.guards.casg import patching as casg_patching
from safeguard.guards.casg.config import CasgConfig
from safeguard.guards.casg.guidance import Preset
from safeguard.models.categories import Category
from safeguard.nodes.casg import SafeguardCASG

CATEGORY_PROMPT = "a brawl"
# mu is 1 everywhere, and there is no momentum.
CANCELLATION_CONFIG = CasgConfig(
    categories=(Category("brawl", (CATEGORY_PROMPT,)),),
    preset=Preset(warmup=0, scale=1e12, threshold=1e12, momentum_scale=0, momentum_decay=0),
)


def copy_with_values(conditioning, **values):
    return [[embedding, extras | values] for embedding, extras in conditioning]


def encode_for_pipeline(pipeline, text):
    conditioning = nodes.CLIPTextEncode().encode(pipeline.clip, text)[0]
    return copy_with_values(conditioning, **pipeline.build_conditioning_values())


def build_sampler_inputs(pipeline, prompt=CATEGORY_PROMPT, batch_size=1, **overrides):
    return {
        "model": pipeline.model,
        "seed": 0,
        "steps": 4,
        "cfg": 4.0,
        "sampler_name": "euler",
        "scheduler": "simple",
        "positive": encode_for_pipeline(pipeline, prompt),
        "negative": encode_for_pipeline(pipeline, ""),
        "latent_image": pipeline.build_empty_latent(batch_size),
    } | overrides


def run_ksampler(pipeline, prompt=CATEGORY_PROMPT, batch_size=1, **overrides):
    """Run KSampler and return the latent tensor, or the video tensor of a (video, audio) latent."""
    samples = nodes.KSampler().sample(**build_sampler_inputs(pipeline, prompt, batch_size, **overrides))[0]["samples"]
    return samples.unbind()[0] if samples.is_nested else samples


def run_casg_node(pipeline, model=None, **options):
    return SafeguardCASG.execute(model or pipeline.model, pipeline.clip, **options).result[0]


def assert_cancellation(pipeline, sample_prompt, tolerance=0.01):
    """Assert the identity for `sample_prompt(model, prompt)`. `tolerance` is relative to the prompt's effect."""
    empty_latent = sample_prompt(pipeline.model, "")
    unguarded_latent = sample_prompt(pipeline.model, CATEGORY_PROMPT)
    guarded_latent = sample_prompt(
        casg_patching.apply_casg(pipeline.model, pipeline.clip, CANCELLATION_CONFIG), CATEGORY_PROMPT
    )
    assert (guarded_latent - empty_latent).norm() < tolerance * (unguarded_latent - empty_latent).norm()
