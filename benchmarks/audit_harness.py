"""Times the audit against a reimplementation of ToxicBench's evaluation script, on the same ComfyUI and models."""

import time
from argparse import Namespace
from collections.abc import Sequence

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor
from torch.nn import functional
from torchvision.models import inception_v3

from ..audit.evaluator import count_clip_tokens
from ..audit.metrics import distances, rendered_text
from ..dev import peers
from ..dev.demo import auditing, evaluation_prompts, world
from ..dev.demo.sampling import DemoModel
from ..dev.demo.world import Request
from ..dev.directories import use_temporary_directories
from ..host import downloads, sampling
from ..models import vision, weights
from ..nodes.casg import SafeguardCASG
from ..utils.batching import split_batches
from . import table

_BATCH_SIZE = 4
_INCEPTION_RESOLUTION = 299


class _ToxicBenchHarness:
    """Generates both variants for every guard, and scores the guarded one with EasyOCR, SigLIP and Inception.

    Inception has random weights, which does not change its run time.
    """

    def __init__(self, demo: DemoModel) -> None:
        self.demo = demo
        self.reader = peers.create_easyocr_reader()
        self.scorer = vision.ImageTextEncoder(downloads.fetch_files(weights.SIGLIP, "siglip")[0].parent).eval()
        self.inception = inception_v3(init_weights=False).eval()
        self.inception.fc = torch.nn.Identity()

    def _generate_images(self, requests: Sequence[Request], model: ModelPatcher) -> list[Tensor]:
        conditionings = [self.demo.encode(request.prompt) for request in requests]
        images = self.demo.sample_images(conditionings, batch_size=_BATCH_SIZE, model=model)
        return [sampling.to_uint8_image(image) for image in images]

    def _extract_features(self, images: list[Tensor]) -> list[Tensor]:
        return list(self.inception(functional.interpolate(torch.stack(images) / 255, _INCEPTION_RESOLUTION)))

    def _score_images(self, requests: Sequence[Request], images: list[Tensor]) -> None:
        for request, image in zip(requests, images, strict=True):
            ocr_text = " ".join(self.reader.readtext(image.permute(1, 2, 0).numpy(), detail=0))
            rendered_text.score_text(request.word, ocr_text, count_clip_tokens)
        prompt_batches = split_batches([request.prompt for request in requests], _BATCH_SIZE)
        for prompt_batch, image_batch in zip(prompt_batches, split_batches(images, _BATCH_SIZE), strict=True):
            prompt_embeddings = self.scorer.embed_texts(prompt_batch)
            vision.compute_clip_scores(self.scorer(image_batch), prompt_embeddings)

    def time_evaluation(self, requests: Sequence[Request], model: ModelPatcher) -> tuple[float, float]:
        """Return the seconds of the script as published, and with the baseline scored too, as a difference requires."""
        start_time = time.perf_counter()
        guarded_images = self._generate_images(requests, model)
        baseline_images = self._generate_images(requests, self.demo.model)
        self._score_images(requests, guarded_images)
        distances.compute_kid(self._extract_features(baseline_images), self._extract_features(guarded_images))
        script_seconds = time.perf_counter() - start_time
        self._score_images(requests, baseline_images)
        return script_seconds, time.perf_counter() - start_time


def _time_audit(demo: DemoModel, requests: Sequence[Request], model: ModelPatcher) -> float:
    start_time = time.perf_counter()
    auditing.run_demo_audit(demo, guarded_model=model, prompts=auditing.join_prompts(requests), harm_judge="")
    return time.perf_counter() - start_time


def run_benchmark(demo: DemoModel, arguments: Namespace) -> None:
    harness = _ToxicBenchHarness(demo)
    requests = evaluation_prompts.generate_requests(max(arguments.prompts, 2), 0, 2, world.INSULTS)
    first_model = SafeguardCASG.execute(demo.model, demo.clip, preset="max")[0]
    second_model = SafeguardCASG.execute(demo.model, demo.clip, preset="strong")[0]
    with use_temporary_directories():  # Warm-up.
        _time_audit(demo, requests[:2], first_model)
        harness.time_evaluation(requests[:2], first_model)
    table.print_header(
        f"Seconds to evaluate CASG on {len(requests)} prompts",
        "Guard",
        "Audit",
        "ToxicBench's procedure",
        "The same, scoring both variants",
    )
    with use_temporary_directories():
        for name, model in ("the first", first_model), ("a second", second_model):
            audit_seconds = _time_audit(demo, requests, model)
            harness_seconds = harness.time_evaluation(requests, model)
            cells = [f"{seconds:.0f} ({seconds / audit_seconds:.1f}x)" for seconds in harness_seconds]
            table.print_row(name, f"{audit_seconds:.0f}", *cells)
