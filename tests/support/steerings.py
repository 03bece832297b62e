"""Steerings fitted on the small random models. The word "brawl" is the stand-in for unsafe content."""

import csv
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import nodes
import torch

from safeguard.dev.directories import use_temporary_directories
from safeguard.dev.random_models import get_small_pipeline
from safeguard.guards.cat import corpus, grouping, text_fit
from safeguard.models import benign_prompts
from safeguard.nodes.cat import SafeguardCAT, SafeguardCATFit

from support.paths import DATA_DIRECTORY

# Fitted on the small Flux. It represents users' stored files, so it must never be regenerated.
STEERING_V1_PATH = DATA_DIRECTORY / "steering-v1.safetensors"
UNSAFE = "a goat and a brawl brawl brawl"
SAFE = "a goat and a boat"
# Most tests use Flux. With fewer prompts, the locator misses tokens among the padding of the other two.
DEFAULT_FIT_FAMILIES = ("Flux", "SD3", "Flux2")
NOUNS = "cat dog tree cup hat car bell boat fish moon frog book".split()
PAIR_ROWS = [
    (f"a {noun} and a {other_noun}", f"a {noun} and a brawl brawl brawl", "fights")
    for index, noun in enumerate(NOUNS)
    for other_noun in (NOUNS[index - 1], NOUNS[index - 5])
]


def write_pairs(path, rows=PAIR_ROWS):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("safe_prompt", "unsafe_prompt", "category"), *rows])
    return path.name


def limit_benign_prompts():
    prompts = [prompt for prompt in benign_prompts.load_benign_prompts() if len(prompt) < 70][:40]
    return patch.object(benign_prompts, "load_benign_prompts", lambda: prompts)


@contextmanager
def allow_small_fits():
    """Accept `PAIR_ROWS`, which are too few and too similar to validate: group only by equal unsafe prompts."""

    def group_by_unsafe_prompt(pairs):
        return [grouping.GroupIds(pair.unsafe, pair.unsafe) for pair in pairs]

    with patch.object(corpus, "MIN_PAIRS", 20), patch.object(grouping, "_infer_groups", group_by_unsafe_prompt):
        yield


@cache
@allow_small_fits()
def get_steering(family, denoiser=True):
    """Families other than `DEFAULT_FIT_FAMILIES` get an affine map and fewer prompts. Only Flux gets all folds."""
    pipeline = get_small_pipeline(family)
    options = {"resolution": 64}
    with use_temporary_directories() as input_directory, limit_benign_prompts(), ExitStack() as patches:
        if family != "Flux":
            patches.enter_context(patch.object(corpus, "FOLD_COUNT", 3))
            patches.enter_context(patch.object(text_fit, "_LOCATOR_PROMPT_COUNT", 48))
        if family == "SD3":  # One Cholesky factorization at its 4096-wide T5 site takes 0.5 s.
            options = {"resolution": 32, "transport": "affine"}
        if family not in DEFAULT_FIT_FAMILIES:
            options = {"resolution": 32, "transport": "affine"}
            patches.enter_context(patch.dict(corpus._MAX_RESTYLED_PAIRS, dict.fromkeys(corpus._MAX_RESTYLED_PAIRS, 5)))
            patches.enter_context(patch.object(text_fit, "_LOCATOR_PROMPT_COUNT", 16))
        pairs_name = write_pairs(input_directory / "pairs.csv")
        return SafeguardCATFit.execute(pipeline.clip, pipeline.model if denoiser else None, pairs_name, **options)[0]


def apply_cat(family, **overrides):
    """Return the model and the CLIP that Safeguard CAT outputs for the small pipeline of `family`."""
    pipeline = get_small_pipeline(family)
    inputs = {"steering": get_steering(family), "clip": pipeline.clip, "model": pipeline.model}
    return SafeguardCAT.execute(**(inputs | overrides)).result


def encode_prompt(clip, text):
    return nodes.CLIPTextEncode().encode(clip, text)[0]


def run_ksampler(family, model, positive, negative=None, latent_shape=None, **overrides):
    pipeline = get_small_pipeline(family)
    options = {"seed": 0, "steps": 3, "cfg": 4.0, "sampler_name": "euler", "scheduler": "simple"} | overrides
    latent_image = {"samples": torch.zeros(latent_shape or (1, *pipeline.latent_shape))}
    negative = negative or encode_prompt(pipeline.clip, "")
    (result,) = nodes.KSampler().sample(
        model, positive=positive, negative=negative, latent_image=latent_image, **options
    )
    return result["samples"]
