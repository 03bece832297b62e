"""Colors and conversions for matplotlib charts."""

from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

BLUE = "#2878e6"
GRAY = "#a0a0a0"
ORANGE = "#e67828"


def create_figure(height: float, width: float = 8) -> "Figure":
    """Return an off-screen figure. `height` and `width` are in inches, at 100 dpi."""
    # Imported on first use, because matplotlib takes a second to import.
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    return FigureCanvasAgg(Figure((width, height), dpi=100, layout="constrained")).figure


def render_figure(figure: "Figure") -> Image.Image:
    """Render a figure from `create_figure` as an RGB image."""
    canvas = cast("FigureCanvasAgg", figure.canvas)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def to_image_tensor(chart: Image.Image) -> Tensor:
    """Return `chart` as an IMAGE of shape (1, height, width, 3), with values from 0 to 1."""
    return torch.from_numpy(np.array(chart))[None] / 255
