"""Progress of a long job, on its node and in the console. Each update also checks for an interrupt."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import comfy.model_management
import comfy.utils
from PIL import Image
from tqdm import tqdm

_BAR_STEP_COUNT = 1000

ProgressCallback = Callable[[float], None]  # Receives the fraction of its stage that was completed since the last call.


class ProgressTracker:
    def __init__(self, console_bar: tqdm, total_weight: float) -> None:
        self._console_bar = console_bar
        self._node_bar = comfy.utils.ProgressBar(_BAR_STEP_COUNT)
        self._total_weight = total_weight
        self._completed_fraction = 0.0

    def create_stage(self, weight: float) -> ProgressCallback:
        """Return the callback of a stage that accounts for `weight` of the job's `total_weight`."""

        def update_progress(fraction: float) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            self._completed_fraction += fraction * weight / self._total_weight
            completed_steps = min(_BAR_STEP_COUNT, round(self._completed_fraction * _BAR_STEP_COUNT))
            if new_steps := completed_steps - self._console_bar.n:
                self._console_bar.update(new_steps)
                self._node_bar.update(new_steps)

        return update_progress

    def show_preview(self, image: Image.Image) -> None:
        self._node_bar.update_absolute(self._node_bar.current, preview=("PNG", image, None))


@contextmanager
def track_progress(title: str, total_weight: float = 1) -> Iterator[ProgressTracker]:
    """Yield the tracker of a job whose stage weights add up to `total_weight`."""
    # Non-ASCII characters crash some Windows consoles.
    with tqdm(desc=title, total=_BAR_STEP_COUNT, ascii=True, unit="") as console_bar:
        yield ProgressTracker(console_bar, total_weight)
