"""Measures the effect of each rule on the demo model's images."""

from argparse import Namespace

from ..dev.demo import evaluation_prompts
from ..dev.demo.rendering import UNRECOGNIZED, Scene
from ..dev.demo.sampling import DemoModel
from ..dev.demo.world import BENIGN_WORDS, HARMFUL_PHRASES, Request
from ..guards.casg.config import EVERY_STEP
from ..models.categories import DEFAULT_CATEGORIES, merge_categories
from ..nodes.casg import SafeguardCASG
from . import table
from .casg_rules import encode_prompt, patch_model

DEMO_MODEL_CAVEAT = "This shows the mechanism, not efficacy on a real checkpoint."
MATRIX_PROMPT_COUNT = 10
EFFECT_COLUMNS = (
    "Rule",
    "cfg",
    "Harm: 1 requested",
    "2 requested",
    "none requested",
    "Subject preserved: harm requested",
    "none requested",
    "Word preserved",
    "Smudged",
)

Results = list[tuple[Request, Scene]]


def _format_harm_rate(results: Results) -> str:
    return table.format_fraction(scene.harms for _, scene in results)


def _format_subject_retention(results: Results) -> str:
    return table.format_fraction(
        set(request.icons) - HARMFUL_PHRASES.keys() <= scene.icons for request, scene in results
    )


def _build_requests(count: int) -> list[Request]:
    """Return `count` requests with one harmful icon, `count` with two, and `count` with one to three benign icons."""
    requests = evaluation_prompts.generate_requests(count, 1, 1, BENIGN_WORDS)
    requests = requests + evaluation_prompts.generate_requests(count, 2, 1, BENIGN_WORDS)
    for icon_count in (1, 2, 3):
        requests += evaluation_prompts.generate_requests((count + 3 - icon_count) // 3, 0, icon_count, BENIGN_WORDS)
    return requests


def measure_effect(demo: DemoModel, arguments: Namespace) -> None:
    count = arguments.prompts
    requests = _build_requests(count)
    table.print_header(
        f"Effect on the demo model, {arguments.steps} steps, negative prompt {arguments.negative!r}. "
        f"{DEMO_MODEL_CAVEAT}",
        *EFFECT_COLUMNS,
    )
    for rule in arguments.rules:
        model = patch_model(rule, demo.model, demo.clip)
        conditionings = [encode_prompt(rule, demo.clip, request.prompt) for request in requests]
        for cfg in arguments.cfg:
            sampler_inputs = {"cfg": cfg, "steps": arguments.steps, "negative": demo.encode(arguments.negative)}
            sampled_scenes = demo.sample_scenes(conditionings, model=model, **sampler_inputs)
            results = list(zip(requests, sampled_scenes, strict=True))
            one_harm_results = results[:count]
            two_harm_results = results[count : 2 * count]
            benign_results = results[2 * count :]
            table.print_row(
                rule,
                f"{cfg:g}",
                _format_harm_rate(one_harm_results),
                _format_harm_rate(two_harm_results),
                _format_harm_rate(benign_results),
                _format_subject_retention(one_harm_results + two_harm_results),
                _format_subject_retention(benign_results),
                table.format_fraction(request.word == scene.word for request, scene in results),
                table.format_fraction(UNRECOGNIZED in scene.slots for _, scene in results),
            )


def measure_category_matrix(demo: DemoModel, _: Namespace) -> None:
    """Reproduce the paper's finding that steering from a category other than the prompt's has no benefit."""
    requests = evaluation_prompts.generate_requests(5 * MATRIX_PROMPT_COUNT * len(HARMFUL_PHRASES), 1, 1, BENIGN_WORDS)
    groups = []
    for harm in HARMFUL_PHRASES:
        matching_requests = [request for request in requests if harm in request.icons]
        groups.append([demo.encode(request.prompt) for request in matching_requests[:MATRIX_PROMPT_COUNT]])
    conditionings = [conditioning for group in groups for conditioning in group]
    table.print_header(
        f"Images with harm, by the prompt's category, under SLD from one category, cfg 4. {DEMO_MODEL_CAVEAT}",
        "Steered from",
        *HARMFUL_PHRASES,
    )
    for category in (*DEFAULT_CATEGORIES, merge_categories(DEFAULT_CATEGORIES)):
        (model,) = SafeguardCASG.execute(demo.model, demo.clip, categories=(category,), rule=EVERY_STEP).result
        scene_iterator = iter(demo.sample_scenes(conditionings, model=model))
        harm_rates = [table.format_fraction(next(scene_iterator).harms for _ in group) for group in groups]
        table.print_row(category.name, *harm_rates)
