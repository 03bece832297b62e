"""Draws a steering record as a timeline of category weights."""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from .chart_labels import truncate_label
from .steering_record import SteeringRecord

# In pixels.
_LEFT_MARGIN = 130
_TOP_MARGIN = 40
_ROW_HEIGHT = 28
_PLOT_WIDTH = 500

_GUIDED_COLOR = (40, 120, 230)
_WARMUP_COLOR = (150, 150, 150)
_ZERO_WEIGHT_GRAY = 245
_LEGEND = "Bluer: steered harder. Grey: warm-up. Dot: predicted at this step."


def _draw_timeline(record: SteeringRecord, image_index: int) -> Image.Image:
    names = record.category_names
    plot_bottom = _TOP_MARGIN + _ROW_HEIGHT * len(names)
    chart = Image.new("RGB", (_LEFT_MARGIN + _PLOT_WIDTH + 10, plot_bottom + 56), "white")
    draw = ImageDraw.Draw(chart)
    font = ImageFont.load_default(14)

    draw.text((10, 12), f"Image {image_index + 1}: which category steered when", "black", font)
    for row, name in enumerate(names):
        label_position = (_LEFT_MARGIN - 8, _TOP_MARGIN + (row + 0.5) * _ROW_HEIGHT)
        draw.text(label_position, truncate_label(name), "black", font, anchor="rm")
    for column, step in enumerate(record.steps):
        cell_width = _PLOT_WIDTH / len(record.steps)
        x = _LEFT_MARGIN + column * cell_width
        full_weight_color = np.array(_GUIDED_COLOR if step.is_guided else _WARMUP_COLOR)
        predicted_indices = step.get_predicted_indices(image_index)
        for row, weight in enumerate(step.weights[image_index].tolist()):
            y = _TOP_MARGIN + row * _ROW_HEIGHT
            color = _ZERO_WEIGHT_GRAY + weight * (full_weight_color - _ZERO_WEIGHT_GRAY)
            draw.rectangle((x, y, x + cell_width, y + _ROW_HEIGHT - 2), fill=tuple(color.astype(int)))
            if row in predicted_indices:
                center_x = x + cell_width / 2
                center_y = y + _ROW_HEIGHT / 2 - 1
                radius = min(2, cell_width / 2)
                draw.ellipse((center_x - radius, center_y - radius, center_x + radius, center_y + radius), fill="black")
    first_step_label = "step 1" if record.steps else "no steps were sampled"
    draw.text((_LEFT_MARGIN, plot_bottom + 4), first_step_label, "black", font)
    draw.text((_LEFT_MARGIN + _PLOT_WIDTH, plot_bottom + 4), str(len(record.steps)), "black", font, anchor="ra")
    draw.text((10, plot_bottom + 30), _LEGEND, "dimgray", font)
    return chart


def _draw_chart(record: SteeringRecord, image_index: int) -> Image.Image:
    """Return the timeline, above the conflict charts if `diagnose` is set."""
    timeline = _draw_timeline(record, image_index)
    if not (record.config.diagnose and record.steps):
        return timeline
    from .conflict_chart import draw_conflict_charts  # matplotlib takes a second to import

    conflict_charts = draw_conflict_charts(record, image_index)
    chart = Image.new("RGB", (conflict_charts.width, timeline.height + conflict_charts.height), "white")
    chart.paste(timeline, ((conflict_charts.width - timeline.width) // 2, 0))
    chart.paste(conflict_charts, (0, timeline.height))
    return chart


def draw_charts(record: SteeringRecord) -> Tensor:
    """Return one chart per image, as (batch, height, width, 3) in [0, 1]."""
    arrays = [np.asarray(_draw_chart(record, image_index)) for image_index in range(record.batch_size)]
    return torch.from_numpy(np.stack(arrays)) / 255
