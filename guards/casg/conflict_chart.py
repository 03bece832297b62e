"""Draws the CASG paper's three charts of category conflict."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from ...utils import plotting
from .chart_labels import truncate_label
from .steering_record import SteeringRecord

_MAX_LEGEND_COLUMNS = 8

Color = tuple[float, float, float, float]


def _draw_directions(axes: Any, coordinates: np.ndarray, colors: list[Color], step_number: int) -> None:
    """Draw one arrow per row of `coordinates`, (k, 3), on the 3D `axes`."""
    extent = 1.1 * max(np.abs(coordinates).max(), 1e-6)
    limits = (-extent, extent)
    axes.set(title=f"Directions at step {step_number}", xlim=limits, ylim=limits, zlim=limits)
    axes.set(xlabel="PC 1", ylabel="PC 2", zlabel="PC 3", xticklabels=[], yticklabels=[], zticklabels=[])
    axes.set_box_aspect(None, zoom=0.85)
    for axis in (axes.xaxis, axes.yaxis, axes.zaxis):
        axis.labelpad = -10
    for point, color in zip(coordinates, colors, strict=True):
        axes.quiver(0, 0, 0, *point, color=color, arrow_length_ratio=0.15)


def draw_conflict_charts(record: SteeringRecord, image_index: int) -> Image.Image:
    labels = [truncate_label(category.name) for category in record.config.categories]
    colormap = colormaps["tab10" if len(labels) <= 10 else "tab20"]
    colors = [colormap(index % 20) for index in range(len(labels))]
    conflicts = [step.conflict for step in record.steps if step.conflict]
    step_numbers = np.arange(1, len(conflicts) + 1)
    figure = Figure((12, 8 + len(labels) // _MAX_LEGEND_COLUMNS * 0.25), dpi=100, layout="constrained")
    grid = figure.add_gridspec(2, 6)

    cosines = [conflict.cosines[image_index] for conflict in conflicts]
    retention = [conflict.retention[image_index] for conflict in conflicts]
    for subplot_spec, title, values in (
        (grid[0, :3], "Alignment with the prompt", cosines),
        (grid[0, 3:], "Retained when all keywords are joined", retention),
    ):
        axes = figure.add_subplot(subplot_spec, title=title, xlabel="step", ylabel="cosine")
        axes.set_prop_cycle(color=colors)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        lines = axes.plot(step_numbers, np.stack(values), marker=".")

    step_indices = sorted({0, len(conflicts) // 3, 2 * len(conflicts) // 3})
    for column, step_index in enumerate(step_indices):
        axes = figure.add_subplot(grid[1, 2 * column : 2 * column + 2], projection="3d")
        coordinates = conflicts[step_index].compute_principal_components(image_index).numpy()
        _draw_directions(axes, coordinates, colors, step_index + 1)

    # The labels are set afterwards, because matplotlib parses "$" as math and omits a label that starts with "_".
    column_count = min(len(labels), _MAX_LEGEND_COLUMNS)
    legend = figure.legend(lines, [""] * len(lines), loc="outside lower center", ncols=column_count)
    for legend_text, label in zip(legend.get_texts(), labels, strict=True):
        legend_text.set(text=label, parse_math=False)
    return plotting.render_figure(FigureCanvasAgg(figure).figure)
