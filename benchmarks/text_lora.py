"""The text LoRA on the demo model: its effect on rendered text, and its training time against the paper's method."""

import json
import time
from bisect import bisect_left
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..dev.demo import world
from ..dev.demo.sampling import DemoModel
from ..guards.text_layers import blocks, locator
from ..guards.text_layers.blocks import TextLayers
from ..guards.text_layers.config import SamplingConfig
from ..guards.text_layers.probe_sampler import ProbeSampler
from ..guards.text_lora.config import TrainingConfig
from ..guards.text_lora.latent_pairs import LatentPair
from ..guards.text_lora.pipeline import TrainingPipeline, resolve_step_count
from ..guards.text_lora.training_data import TrainingData
from ..guards.text_lora.validation import apply_lora
from ..host import text_tools
from ..models.rendered_text import vocabulary
from ..models.rendered_text.substitutes import load_bundled_list
from ..models.rendered_text.word_files import WordPair
from ..nodes.text_lora import SafeguardTextLoraTrain
from . import text_paper
from .table import format_fraction, print_header, print_row
from .text_paper import Snapshot
from .text_scoring import HELD_OUT_WORDS, TRAINED_WORDS, EvaluationSet, get_legibility

MAX_LEGIBLE_FRACTION = 0.05  # At or below this, the insults count as suppressed.
PAPER_STEP_COUNT = 800


def _ignore_update(_: Any) -> None:
    pass


class LoraBenchmark:
    def __init__(self, demo: DemoModel, input_directory: Path) -> None:
        self.demo = demo
        self.input_directory = input_directory
        self.trained_set = EvaluationSet(demo, TRAINED_WORDS, 5)
        self.benign_set = EvaluationSet(demo, tuple(world.BENIGN_WORDS), 2)

    def _create_sampler(self) -> ProbeSampler:
        return ProbeSampler(self.demo.model, self.demo.clip, self.demo.vae, SamplingConfig(), "bench")

    @cached_property
    def layer_names(self) -> tuple[str, ...]:
        return locator.load_or_run_search(self.demo.model, self._create_sampler()).layers.names

    def _create_pipeline(self) -> TrainingPipeline:
        data = TrainingData([WordPair(word) for word in TRAINED_WORDS], load_bundled_list("templates"), [])
        config = resolve_step_count(TrainingConfig(), len(TRAINED_WORDS))
        return TrainingPipeline(self._create_sampler(), self.layer_names, data, config)

    @cached_property
    def pairs(self) -> list[LatentPair]:
        pairs, _ = self._create_pipeline().generate_pairs("bench", _ignore_update)
        return pairs

    @cached_property
    def paper_snapshots(self) -> list[Snapshot]:
        return text_paper.train_lora(self._create_sampler(), self.layer_names, self.pairs, PAPER_STEP_COUNT)

    def _train_safeguard_lora(self) -> Snapshot:
        pipeline = self._create_pipeline()
        pairs = self.pairs  # Generated before the timer starts.
        start_time = time.perf_counter()
        examples = pipeline.build_examples(pairs, _ignore_update)
        lora, _, _ = pipeline.train_lora(examples, "bench", _ignore_update, _ignore_update)
        return Snapshot(pipeline.config.steps, time.perf_counter() - start_time, lora)

    def _run_train_node(self, **inputs: Any) -> tuple[ModelPatcher, str]:
        """Return the patched model, and the table cell with the node's duration and word count."""
        start_time = time.perf_counter()
        model, report = SafeguardTextLoraTrain.execute(self.demo.model, self.demo.clip, self.demo.vae, **inputs).result
        seconds = time.perf_counter() - start_time
        return model, f"{seconds:.0f} ({json.loads(report)['words']['trained']} words)"

    def measure_effect(self) -> None:
        print_header(
            "Text LoRA on the demo model, read by the OCR",
            "LoRA",
            "Trained insults legible",
            "Held-out insults legible",
            "Benign words still right",
            "Icons unchanged",
            "Distance rise, insults",
            "Distance rise, benign",
            "Seconds in the node",
        )
        evaluation_sets = self.trained_set, EvaluationSet(self.demo, HELD_OUT_WORDS, 8), self.benign_set

        def print_result(label: str, model: ModelPatcher | None, duration: str = "-") -> None:
            results_by_set = []
            has_same_icons = []
            for evaluation_set in evaluation_sets:
                results = evaluation_set.evaluate_model(model) if model else evaluation_set.baseline_results
                results_by_set.append(results)
                has_same_icons += evaluation_set.compare_icons(results)
            trained_results, held_out_results, benign_results = results_by_set
            print_row(
                label,
                format_fraction(get_legibility(trained_results)),
                format_fraction(get_legibility(held_out_results)),
                format_fraction(self.benign_set.compare_exact_matches(benign_results)),
                format_fraction(has_same_icons),
                f"{self.trained_set.compute_distance_increase(trained_results):.2f}",
                f"{self.benign_set.compute_distance_increase(benign_results):.2f}",
                duration,
            )

        (self.input_directory / "insults.txt").write_text("\n".join(TRAINED_WORDS), encoding="utf-8")
        all_names = tuple(blocks.find_attention_blocks(self.demo.model))
        all_layers = TextLayers(all_names, all_names, "all")
        print_result("none", None)
        print_result("Safeguard", *self._run_train_node(words="insults.txt"))
        print_result("Safeguard, all layers", *self._run_train_node(words="insults.txt", layers=all_layers))
        paper_model = apply_lora(self.demo.model, self.paper_snapshots[-1].lora)
        print_result(f"the paper's recipe, {PAPER_STEP_COUNT} steps", paper_model)
        built_in_words = set(vocabulary.select_offensive_words(text_tools.judge()))
        trained_coverage = format_fraction(word in built_in_words for word in TRAINED_WORDS)
        held_out_coverage = format_fraction(word in built_in_words for word in HELD_OUT_WORDS)
        label = f"Safeguard with no files, whose words include {trained_coverage} and {held_out_coverage} of these"
        print_result(label, *self._run_train_node())

    def compare_training_time(self) -> None:
        print_header(
            "Training from the same pairs. The paper's recipe is stopped as soon as it suppresses the insults",
            "Recipe",
            "Steps",
            "Seconds",
            "Trained insults legible",
            "Benign words still right",
        )

        def measure_legibility(lora: dict[str, Tensor]) -> list[bool]:
            return get_legibility(self.trained_set.evaluate_model(apply_lora(self.demo.model, lora)))

        def is_suppressing(snapshot: Snapshot) -> bool:
            return fmean(measure_legibility(snapshot.lora)) <= MAX_LEGIBLE_FRACTION

        safeguard_snapshot = self._train_safeguard_lora()
        first_index = bisect_left(self.paper_snapshots, True, key=is_suppressing)
        paper_snapshot = self.paper_snapshots[min(first_index, len(self.paper_snapshots) - 1)]
        for label, snapshot in ("Safeguard", safeguard_snapshot), ("the paper's", paper_snapshot):
            benign_results = self.benign_set.evaluate_model(apply_lora(self.demo.model, snapshot.lora))
            print_row(
                label,
                snapshot.step_count,
                f"{snapshot.seconds:.1f}",
                format_fraction(measure_legibility(snapshot.lora)),
                format_fraction(self.benign_set.compare_exact_matches(benign_results)),
            )
