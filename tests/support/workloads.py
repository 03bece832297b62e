"""Smaller prompt sets for text LoRA trainings and layer searches on the demo model.

The nodes have no inputs for these sizes. The benchmarks use the defaults.
"""

from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from safeguard.dev.environment import ROOT
from safeguard.guards.text_layers import locator
from safeguard.guards.text_lora import pipeline as text_lora_pipeline
from safeguard.guards.text_lora import training, validation

REDUCED_CONSTANTS = {
    text_lora_pipeline: {"_MIN_OFFENSIVE_PROMPTS": 32, "_MIN_BENIGN_PROMPTS": 16, "_DRAWS_PER_BENIGN_PROMPT": 6},
    training: {"_CALIBRATION_PROMPT_COUNT": 32},
    validation: {"_IMAGE_COUNT": 6},
    locator: {"PROBE_COUNT": 4},
}


@contextmanager
def reduce_workloads():
    """Apply `REDUCED_CONSTANTS` in this process."""
    with ExitStack() as stack:
        for module, constants in REDUCED_CONSTANTS.items():
            stack.enter_context(patch.multiple(module, **constants))
        yield


def reduce_server_workloads(pack_directory):
    """Apply `REDUCED_CONSTANTS` to a server's copy of the pack, before it starts."""
    for module, constants in REDUCED_CONSTANTS.items():
        assert constants.keys() <= vars(module).keys(), f"{module.__name__} lacks one of {list(constants)}."
        with (pack_directory / Path(module.__file__).relative_to(ROOT)).open("a", encoding="utf-8") as file:
            file.writelines(f"{name} = {value!r}\n" for name, value in constants.items())
