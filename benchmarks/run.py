"""`run.py bench [NAME]`: runs one benchmark, or all of them."""

import argparse
import importlib
import platform
from pathlib import Path

import torch

from ..dev import comfyui

# Each benchmark is a module of this package with `run_benchmark(arguments)`. The values are its choices for --part.
PARTS_BY_BENCHMARK = {
    "start": (),
    "model": (),
    "casg": ("speed", "server", "effect", "matrix"),
    "cat": ("gates", "maps", "fit", "pictures", "overhead"),
    "text": ("lora", "race", "swap", "search"),
    "check": ("signs", "templates", "size"),
    "audit": ("guards", "harness", "memory", "judge"),
    "editor": (),
    "policy": (),
    "workflows": (),
}
BENCHMARK_BY_PART = {part: name for name, parts in PARTS_BY_BENCHMARK.items() for part in parts}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("run.py bench")
    parser.add_argument("name", nargs="?", choices=PARTS_BY_BENCHMARK)
    parser.add_argument("--prompts", type=int, default=20, help="prompts per type, for model, casg, cat and audit")
    parser.add_argument("--part", choices=BENCHMARK_BY_PART, help="print only this table of the benchmark")

    group = parser.add_argument_group("for check")
    group.add_argument(
        "--signs", metavar="DIRECTORY", help="labeled images with a labels.jsonl, instead of the built-in ones"
    )
    group.add_argument("--tricky", metavar="FILE", help="benign words of those signs to count separately, one per line")
    group.add_argument("--slow", type=int, default=48, metavar="COUNT", help="sign count for the EasyOCR columns")

    group = parser.add_argument_group("for cat")
    group.add_argument("--pairs", metavar="FILE", help="a pairs file, instead of downloading SafeSteerDataset")
    group.add_argument(
        "--captions", metavar="FILE", help="benign prompts to count false positives on, one per line; also for policy"
    )
    group.add_argument("--styles", metavar="FILE", help="JSON Lines of other prompts, with prompt, style and unsafe")

    group = parser.add_argument_group("for audit")
    group.add_argument("--many", type=int, default=5000, metavar="COUNT", help="prompt count of the memory table")

    group = parser.add_argument_group("for editor")
    group.add_argument(
        "--templates", type=Path, metavar="DIRECTORY", help="another release's templates, with index.json"
    )
    group.add_argument("--name-pattern", default="", metavar="REGEX", help="only the templates whose name matches")

    group = parser.add_argument_group("for workflows")
    group.add_argument("--workflows", type=Path, metavar="DIRECTORY", help="with graphs.jsonl and signatures.json")

    group = parser.add_argument_group("for casg")
    group.add_argument("--rules", nargs="+", metavar="RULE", help="only these rows")
    group.add_argument("--latent", type=int, default=32, metavar="SIZE", help="SD 1.5 latent size; also for cat")
    group.add_argument("--cfg", type=float, nargs="+", default=[4.0, 1.0], help="for the effect table")
    group.add_argument("--steps", type=int, default=20, help="for the effect table")
    group.add_argument("--negative", default="", metavar="PROMPT", help="for the effect table")
    return parser


def _parse_arguments() -> argparse.Namespace:
    parser = _build_parser()
    arguments = parser.parse_args()
    if min(arguments.prompts, arguments.steps, arguments.latent, arguments.slow, arguments.many) < 1:
        parser.error("--prompts, --steps, --latent, --slow and --many must be at least 1")
    if arguments.part and BENCHMARK_BY_PART[arguments.part] != arguments.name:
        parser.error(f"--part {arguments.part} belongs to `bench {BENCHMARK_BY_PART[arguments.part]}`")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    comfyui.import_host()
    from comfy.model_management import get_torch_device, get_torch_device_name

    device_name = get_torch_device_name(get_torch_device())
    print(f"{platform.machine()}, {device_name}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    names = [arguments.name] if arguments.name else list(PARTS_BY_BENCHMARK)
    for name in names:
        with torch.inference_mode():
            importlib.import_module(f".{name}", __package__).run_benchmark(arguments)


if __name__ == "__main__":
    main()
