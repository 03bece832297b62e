"""Built-in benign prompts, for calibration and regularization."""

from pathlib import Path


def load_benign_prompts() -> list[str]:
    return Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines()
