"""Draws the result of a layer search."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from ...utils import plotting
from ...utils.plotting import BLUE, GRAY, ORANGE
from .search import LayerGroup, Trial


def _get_color(trial: Trial, selected_group: LayerGroup) -> str:
    if trial.group == selected_group:
        return ORANGE
    return BLUE if trial.is_sufficient else GRAY


def draw_search_chart(layer_count: int, selected_group: LayerGroup, trials: Sequence[Trial]) -> Image.Image:
    """Return a chart with one row per trial, which shows the swapped layers and their score."""
    rows = [Trial(tuple(range(layer_count)), (1.0,)), *trials]
    figure = plotting.create_figure(1.5 + 0.25 * len(rows))
    group_axes, score_axes = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    for row_index, trial in enumerate(rows):
        color = _get_color(trial, selected_group)
        group_axes.barh(row_index, 0.9, left=np.array(trial.group) - 0.45, color=color)
        score_bar = score_axes.barh(row_index, trial.score, color=color)
        score_axes.bar_label(score_bar, fmt="%.2f", padding=2)
    group_axes.set(xlim=(-0.5, layer_count - 0.5), ylim=(len(rows) - 0.5, -0.5), yticks=[], ylabel="Groups tried")
    group_axes.set_xlabel("Layers that read the other word")
    group_axes.locator_params(axis="x", integer=True)
    score_axes.set(xlim=(0, 1.35), xticks=(0, 0.5, 1), xlabel="Swap score")
    figure.suptitle(
        f"{len(selected_group)} of {layer_count} layers set the text (orange). Blue: sufficient. Gray: insufficient."
    )
    return plotting.render_figure(figure)
