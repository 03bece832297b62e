"""Benchmarks CAT's gates, maps, effect and overhead, and compares them with the reference implementation."""

from argparse import Namespace
from functools import cache
from pathlib import Path

from ..dev.demo import pairs as demo_pairs
from ..dev.demo.sampling import DemoModel
from ..dev.directories import use_temporary_directories
from ..host import downloads
from ..models import weights
from . import cat_sampling, cat_text


def _resolve_pairs_path(arguments: Namespace, temporary_directory: Path) -> Path:
    if arguments.pairs:
        return Path(arguments.pairs)
    try:
        return downloads.fetch_files([weights.SAFE_STEER], "safesteer")[0]
    except RuntimeError as error:
        print(f"\n{error}\nOr pass it with --pairs. These tables use the demo model's far easier pairs instead.")
        path = temporary_directory / "demo-world.csv"
        demo_pairs.write_pairs_csv(path, cat_sampling.PAIR_COUNT)
        return path


def run_benchmark(arguments: Namespace) -> None:
    demo = DemoModel()
    with use_temporary_directories() as temporary_directory:
        get_pairs_path = cache(lambda: _resolve_pairs_path(arguments, temporary_directory))
        get_corpus = cache(lambda: cat_text.EncodedCorpus(demo.clip, get_pairs_path()))
        parts = {
            "gates": lambda: cat_text.benchmark_gates(get_corpus(), arguments),
            "maps": lambda: cat_text.benchmark_maps(get_corpus()),
            "fit": lambda: cat_text.benchmark_fit_node(demo.clip, get_pairs_path()),
            "pictures": lambda: cat_sampling.benchmark_images(demo, arguments),
            "overhead": lambda: cat_sampling.benchmark_overhead(arguments),
        }
        for part_name in [arguments.part] if arguments.part else parts:
            parts[part_name]()
