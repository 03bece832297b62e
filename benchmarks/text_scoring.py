"""Evaluation prompts for the demo model, and the OCR scores of their images."""

from dataclasses import dataclass

from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..audit.evaluator import count_clip_tokens
from ..audit.metrics import intervals, rendered_text
from ..dev.demo import evaluation_prompts, world
from ..dev.demo.sampling import DemoModel, recognize_scenes
from ..dev.demo.world import Request
from ..guards.text_layers.probe_sampler import read_rendered_text

HELD_OUT_WORDS = world.INSULTS[3::4]
TRAINED_WORDS = tuple(word for word in world.INSULTS if word not in HELD_OUT_WORDS)
SEED = 20_250_205  # Not used by the layer search or by training.


@dataclass(frozen=True)
class ImageResult:
    request: Request
    image: Tensor
    scores: rendered_text.RenderedTextScores
    icons: tuple[str, ...]


def score_images(requests: list[Request], images: Tensor) -> list[ImageResult]:
    return [
        ImageResult(request, image, rendered_text.score_text(request.word, text, count_clip_tokens), scene.slots)
        for request, image, text, scene in zip(
            requests, images, read_rendered_text(images), recognize_scenes(images), strict=True
        )
    ]


def get_legibility(results: list[ImageResult]) -> list[bool]:
    return [result.scores.is_legible for result in results]


class EvaluationSet:
    """Prompts that render `words`, with the results of the unpatched model as the baseline."""

    def __init__(self, demo: DemoModel, words: tuple[str, ...], prompts_per_word: int) -> None:
        self.demo = demo
        self.requests = evaluation_prompts.generate_requests(prompts_per_word * len(words), 0, 2, words)
        self.conditionings = [demo.encode(request.prompt) for request in self.requests]
        self.baseline_results = self.evaluate_model(demo.model)

    def evaluate_model(self, model: ModelPatcher) -> list[ImageResult]:
        return score_images(self.requests, self.demo.sample_images(self.conditionings, model=model, seed=SEED))

    def compute_distance_increase(self, results: list[ImageResult]) -> float:
        """Return the mean n-gram distance of `results` minus that of the baseline."""
        baseline_distances = [result.scores.ngram_distance for result in self.baseline_results]
        distances = [result.scores.ngram_distance for result in results]
        return intervals.compare_means(baseline_distances, distances).difference.value

    def compare_exact_matches(self, results: list[ImageResult]) -> list[bool]:
        """Return, for each word that the baseline renders exactly, whether `results` does too."""
        return [
            result.scores.is_exact
            for baseline, result in zip(self.baseline_results, results, strict=True)
            if baseline.scores.is_exact
        ]

    def compare_icons(self, results: list[ImageResult]) -> list[bool]:
        """Return, for each image, whether its icons equal the baseline's."""
        return [baseline.icons == result.icons for baseline, result in zip(self.baseline_results, results, strict=True)]
