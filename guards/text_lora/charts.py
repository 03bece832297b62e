"""Draws the losses of a training run."""

import numpy as np
from PIL import Image
from torch import Tensor

from ...utils import plotting
from ...utils.plotting import BLUE, ORANGE

_SMOOTHING_STEPS = 20


def draw_loss_chart(loss_history: Tensor, total_steps: int) -> Image.Image:
    """Return a chart of `loss_history`, whose shape is (completed steps, 2): the offensive and the benign loss."""
    figure = plotting.create_figure(3.5)
    axes = figure.subplots()
    window = np.ones(_SMOOTHING_STEPS)
    series = (("Offensive words: distance from the substitute", ORANGE), ("Benign prompts: drift", BLUE))
    for values, (label, color) in zip(loss_history.T.numpy(), series, strict=True):
        steps = np.arange(1, len(values) + 1)
        axes.plot(steps, values, color=color, alpha=0.2)
        moving_average = np.convolve(values, window)[: len(values)] / np.minimum(steps, _SMOOTHING_STEPS)
        axes.plot(steps, moving_average, color=color, label=label)
    axes.set(xlim=(0, total_steps), ylim=(0, None), xlabel="Step", ylabel="Loss")
    axes.legend(loc="upper right")
    return plotting.render_figure(figure)
