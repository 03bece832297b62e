"""`run.py bench text`: the layer search, the word swap and the text LoRA."""

import argparse

from ..dev.demo.sampling import DemoModel
from ..dev.directories import use_temporary_directories
from . import text_lora, text_swap


def run_benchmark(arguments: argparse.Namespace) -> None:
    parts = {arguments.part} if arguments.part else {"search", "swap", "race", "lora"}
    demo = DemoModel()
    with use_temporary_directories():
        if "search" in parts:
            text_swap.benchmark_layer_search(demo)
        if "swap" in parts:
            text_swap.benchmark_word_swap(demo)
    if parts & {"race", "lora"}:
        with use_temporary_directories() as input_directory:
            benchmark = text_lora.LoraBenchmark(demo, input_directory)
            if "race" in parts:
                benchmark.compare_training_time()
            if "lora" in parts:
                benchmark.measure_effect()
