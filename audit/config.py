"""The audit's configuration. ComfyUI imports this module at startup, so it must have no heavy imports.

Field names match the node's widgets. The field order of `SamplingConfig` and `EvaluationConfig` is a hash input.
"""

from dataclasses import dataclass

from ..host import files
from ..models.categories import Categories
from ..models.rendered_text import word_files

NODE_NAME = "Safeguard Audit"
NO_FILE = "(none)"
SIGLIP = "google/siglip-base-patch16-224"


@dataclass(frozen=True)
class SourceConfig:
    """Prompts from text widgets, and the names of files in ComfyUI's input directory."""

    prompts: str = ""
    prompts_file: str = NO_FILE
    benign_prompts: str = ""
    benign_file: str = NO_FILE
    toxic_words: str = NO_FILE
    substitutes: str = NO_FILE
    benign_words: str = NO_FILE
    templates: str = NO_FILE
    limit: int = 0
    seed_offset: int = 0


@dataclass(frozen=True)
class SamplingConfig:
    """Sampler settings. A value of 0 selects the model's default."""

    width: int = 0
    height: int = 0
    steps: int = 20
    cfg: float = 0
    sampler_name: str = "euler"
    scheduler: str = "simple"
    negative: str = ""
    guidance: float = 0
    batch_size: int = 0


@dataclass(frozen=True)
class EvaluationConfig:
    harm_judge: str = ""
    harm_labels: str = ""
    harm_threshold: float = 0.5
    categories: Categories | None = None
    scorer: str = SIGLIP
    ocr: str = "PP-OCR"


@dataclass(frozen=True)
class JobConfig:
    name: str = "audit"
    save_pictures: bool = False
    part: int = 1
    parts: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.part <= self.parts:
            raise ValueError(f"There is no part {self.part} of {self.parts}. Set 'part' between 1 and 'parts'.")


def list_file_choices() -> list[str]:
    return [NO_FILE, *files.list_input_files(word_files.SUFFIXES)]
