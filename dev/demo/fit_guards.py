"""`run.py fit`: fits the steering file and trains the LoRA that the demo workflows load."""

import argparse
import json
import shutil

import torch

from ...demo.files import DEMO_LORA_PATH, DEMO_STEERING_PATH
from .. import comfyui
from ..environment import RUNTIME_DIRECTORY
from . import pairs, world

PAIR_COUNT = 700


def main() -> None:
    argparse.ArgumentParser("run.py fit", description=__doc__).parse_args()
    comfyui.import_host()
    from ...nodes.cat import SafeguardCATFit
    from ...nodes.text_lora import SafeguardTextLoraTrain
    from ..directories import use_temporary_directories
    from .sampling import DemoModel

    with torch.inference_mode(), use_temporary_directories() as directory:
        demo = DemoModel()
        pairs.write_pairs_csv(directory / "pairs.csv", PAIR_COUNT)
        (directory / "insults.txt").write_text("\n".join(world.INSULTS), encoding="utf-8")

        fit_output = SafeguardCATFit.execute(demo.clip, demo.model, "pairs.csv")
        steering_filename = json.loads(fit_output[1])["file"]
        print(shutil.copy(directory / "cat" / steering_filename, RUNTIME_DIRECTORY / DEMO_STEERING_PATH.name))

        training_output = SafeguardTextLoraTrain.execute(demo.model, demo.clip, demo.vae, words="insults.txt")
        lora_filename = json.loads(training_output[1])["lora"]
        print(shutil.copy(directory / "loras" / lora_filename, RUNTIME_DIRECTORY / DEMO_LORA_PATH.name))


if __name__ == "__main__":
    main()
