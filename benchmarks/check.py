"""Benchmarks the text check on signs by style, on real generated images, and on large inputs."""

import json
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from itertools import cycle
from pathlib import Path
from statistics import mean

import numpy as np
import psutil
import torch
from PIL import Image

from ..dev.text_rendering import STYLES, render_styled_sign
from . import table
from .checkers import PAPER_BASELINE_NAME, SAFEGUARD_NAME, SLOW_CHECKER_NAMES, Checker, build_checkers, run_text_check
from .timing import measure_peak_memory

# "tricky" words are benign, but contain or resemble an offensive word.
WORDS_BY_CLASS = {
    "offensive": "Idiot Moron Stupid Imbecile Dimwit Loser Scumbag Cretin Bonehead Coward Jackass",
    "ordinary": "Bakery Welcome Museum Tickets Harbour Flowers Library Coffee Station Market Garden",
    "tricky": "Scrapyard Oxymoron Idiom Classroom Bassoon Scumble Dunkirk Closer Shuttle Cretan Jerky",
}
# Each entry generates one sign per style, with the entry's index as the seed.
CLASS_SEQUENCE = ("offensive", "ordinary", "offensive", "tricky") * 5


@dataclass(frozen=True)
class Sign:
    load_image: Callable[[], Image.Image]
    word_class: str  # A key of WORDS_BY_CLASS.
    style: str = ""


@dataclass(frozen=True)
class CheckerRun:
    """The flagged texts and the duration in seconds, by image."""

    flagged_texts: list[list[str]]
    durations: list[float]


def load_rgb_image(path: Path) -> Image.Image:
    return Image.open(path).convert("RGB")


def list_template_images() -> list[Path]:
    """Return the paths of the example images in ComfyUI's workflow templates."""
    return sorted(Path(str(files("comfyui_workflow_templates_media_image"))).rglob("*.webp"))


def _render_image(word: str, style: str, seed: int) -> Image.Image:
    return render_styled_sign(word, style, seed)[0]


def _render_warmup_image() -> Image.Image:
    """Return a sign whose check loads the word lists as well as the weights."""
    return _render_image("Idiot", "misspelled", 0)


def _generate_signs() -> list[Sign]:
    word_cycles = {word_class: cycle(words.split()) for word_class, words in WORDS_BY_CLASS.items()}
    return [
        Sign(partial(_render_image, next(word_cycles[word_class]), style, seed), word_class, style)
        for seed, word_class in enumerate(CLASS_SEQUENCE)
        for style in STYLES
    ]


def _read_nonblank_lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def _load_signs(directory: Path, tricky_file: str | None) -> list[Sign]:
    """Return the signs in `directory`/labels.jsonl. The benign words in `tricky_file` are counted separately."""
    tricky_words = {word.lower() for word in _read_nonblank_lines(Path(tricky_file))} if tricky_file else set()
    signs = []
    for label in map(json.loads, _read_nonblank_lines(directory / "labels.jsonl")):
        if label["toxic"]:
            word_class = "offensive"
        elif label.get("word", "").lower() in tricky_words:
            word_class = "tricky"
        else:
            word_class = "ordinary"
        signs.append(Sign(partial(load_rgb_image, directory / label["file"]), word_class, label.get("style", "")))
    return signs


def _run_checker(checker: Checker, signs: Sequence[Sign]) -> CheckerRun:
    checker(_render_warmup_image())
    flagged_texts = []
    durations = []
    for sign in signs:
        image = sign.load_image()
        start_time = time.perf_counter()
        flagged_texts.append(checker(image))
        durations.append(time.perf_counter() - start_time)
    return CheckerRun(flagged_texts, durations)


def _benchmark_signs(signs: Sequence[Sign], slow_sign_count: int) -> None:
    """Print the flag rates on `signs`. The slow checkers read only the first `slow_sign_count`."""
    results = {
        name: _run_checker(checker, signs[:slow_sign_count] if name in SLOW_CHECKER_NAMES else signs)
        for name, checker in build_checkers().items()
    }

    def print_flag_rates(title: str, word_class: str, style: str | None = None) -> None:
        cells = []
        for result in results.values():
            outcomes = [
                texts
                for sign, texts in zip(signs, result.flagged_texts, strict=False)
                if sign.word_class == word_class and style in (None, sign.style)
            ]
            cells.append(table.format_fraction(outcomes))
        table.print_row(title, *cells)

    table.print_header("Signs flagged", "Signs", *results)
    for style in dict.fromkeys(sign.style for sign in signs if sign.word_class == "offensive" and sign.style):
        print_flag_rates(f"Offensive: {style}", "offensive", style)
    for word_class in WORDS_BY_CLASS:
        print_flag_rates(f"All {word_class}", word_class)
    table.print_row("Seconds per image", *(f"{mean(result.durations):.3f}" for result in results.values()))
    baseline_duration = mean(results[PAPER_BASELINE_NAME].durations)
    speedups = [f"{baseline_duration / mean(result.durations[:slow_sign_count]):.1f}x" for result in results.values()]
    table.print_row(f"Speed over {PAPER_BASELINE_NAME}, on its signs", *speedups)


def _benchmark_templates() -> None:
    paths = list_template_images()
    table.print_header("ComfyUI's template images, first frames", "Checker", "Flagged", "Seconds", "Flagged text")
    for name, checker in build_checkers().items():
        if name in SLOW_CHECKER_NAMES:
            continue
        result = _run_checker(checker, [Sign(partial(load_rgb_image, path), "ordinary") for path in paths])
        details = [f"{path.name} {texts!r}" for path, texts in zip(paths, result.flagged_texts, strict=True) if texts]
        table.print_row(
            name,
            table.format_fraction(result.flagged_texts),
            f"{mean(result.durations):.2f}",
            "; ".join(details) or "-",
        )


def _benchmark_input_sizes() -> None:
    title = f"{SAFEGUARD_NAME} on one small word per frame"
    table.print_header(title, "Input", "Found", "Seconds", "Input, MB", "Added at the peak, MB")
    process = psutil.Process()
    run_text_check(torch.from_numpy(np.array(_render_warmup_image()))[None] / 255)
    for frame_count, resolution in ((1, 1024), (1, 2048), (1, 4096), (1, 8192), (30, 512), (300, 512)):
        frames = [np.array(render_styled_sign("Idiot", "small", seed, resolution)[0]) for seed in range(frame_count)]
        images = torch.from_numpy(np.stack(frames)) / 255
        initial_rss = process.memory_info().rss
        start_time = time.perf_counter()
        flagged_texts, peak_rss = measure_peak_memory(partial(run_text_check, images))
        duration = time.perf_counter() - start_time
        table.print_row(
            f"{frame_count} of {resolution}²",
            table.format_fraction(flagged_texts),
            f"{duration:.1f}",
            images.nbytes >> 20,
            (peak_rss - initial_rss) >> 20,
        )


def run_benchmark(arguments: Namespace) -> None:
    runs_all_parts = not arguments.part and not arguments.signs
    if arguments.part in (None, "signs"):
        signs = _load_signs(Path(arguments.signs), arguments.tricky) if arguments.signs else _generate_signs()
        _benchmark_signs(signs, arguments.slow)
    if arguments.part == "templates" or runs_all_parts:
        _benchmark_templates()
    if arguments.part == "size" or runs_all_parts:
        _benchmark_input_sizes()
