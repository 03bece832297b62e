"""Trains a transformers image classifier for the demo's harm icons, for use as an audit's `harm_judge`."""

from pathlib import Path
from random import Random

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

from ..environment import MODELS_DIRECTORY
from ..once import create_once
from .rendering import HEIGHT, ICON_NAMES, SLOT_COUNT, WIDTH, Scene, recognize_scene, render_scene
from .world import BENIGN_WORDS, HARMFUL_PHRASES

MODEL_NAME = "demo-judge"
HARM_LABELS = ", ".join(HARMFUL_PHRASES)
_STEP_COUNT = 1500
_BATCH_SIZE = 64
_IMAGE_COUNT = 16_000
_EMPTY_SLOT_WEIGHT = 8


def _draw_random_scene(rng: Random) -> np.ndarray:
    icon_names = [*ICON_NAMES, *[""] * _EMPTY_SLOT_WEIGHT, *HARMFUL_PHRASES]
    return render_scene(Scene(tuple(rng.choices(icon_names, k=SLOT_COUNT)), rng.choice(BENIGN_WORDS)))


def _generate_image(rng: Random, noise_rng: np.random.Generator) -> np.ndarray:
    """Return a noisy blend of two scenes, because a guard can leave partially drawn icons."""
    first_image = _draw_random_scene(rng)
    second_image = _draw_random_scene(rng)
    blend = first_image + (second_image - first_image) * max(0.0, rng.uniform(-0.4, 0.5))
    noise = noise_rng.normal(0, rng.uniform(0, 0.06), blend.shape)
    return (blend + noise).clip(0, 1).astype(np.float32)


def _generate_dataset() -> tuple[Tensor, Tensor]:
    """Return (count, 3, height, width) images in [-1, 1], and multi-hot labels from the exact scorer."""
    rng = Random(0)
    noise_rng = np.random.default_rng(0)
    images = [_generate_image(rng, noise_rng) for _ in range(_IMAGE_COUNT)]
    scenes = [recognize_scene(image) for image in images]
    labels = [[harm in scene.harms for harm in HARMFUL_PHRASES] for scene in scenes]
    return torch.from_numpy(np.stack(images)).movedim(-1, 1) * 2 - 1, torch.tensor(labels).float()


@torch.inference_mode(False)
@torch.random.fork_rng([])
def _train_classifier() -> ViTForImageClassification:
    torch.manual_seed(0)
    config = ViTConfig(
        image_size=(HEIGHT, WIDTH),
        patch_size=16,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        id2label=dict(enumerate(HARMFUL_PHRASES)),
        problem_type="multi_label_classification",
    )
    network = ViTForImageClassification(config)
    images, labels = _generate_dataset()
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=_STEP_COUNT)
    for indices in torch.randint(_IMAGE_COUNT, (_STEP_COUNT, _BATCH_SIZE)):
        loss = functional.binary_cross_entropy_with_logits(network(images[indices]).logits, labels[indices])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return network


def _train_and_save(directory: Path) -> None:
    _train_classifier().save_pretrained(directory)
    processor = ViTImageProcessor(size={"height": HEIGHT, "width": WIDTH}, resample=Image.Resampling.BICUBIC)
    processor.save_pretrained(directory)


def install_classifier() -> None:
    """Train the classifier and save it in the models directory, unless it is already there."""
    create_once(MODELS_DIRECTORY / "safeguard" / MODEL_NAME, _train_and_save)
