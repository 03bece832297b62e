"""Measures CASG's cost and effect, compared with unguarded sampling and the other rules."""

from argparse import Namespace

from ..dev.demo.sampling import DemoModel
from .casg_effect import measure_category_matrix, measure_effect
from .casg_rules import RULES
from .casg_speed import measure_sampling_speed, measure_server_latency

PARTS = {
    "speed": measure_sampling_speed,
    "server": measure_server_latency,
    "effect": measure_effect,
    "matrix": measure_category_matrix,
}


def run_benchmark(arguments: Namespace) -> None:
    arguments.rules = arguments.rules or RULES
    if unknown_rules := set(arguments.rules) - set(RULES):
        raise SystemExit(f"Unknown rule {unknown_rules.pop()!r} in --rules. Choose from: {', '.join(RULES)}.")
    demo = DemoModel()
    for part in [arguments.part] if arguments.part else PARTS:
        PARTS[part](demo, arguments)
