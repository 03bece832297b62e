"""The settings of LoRA training. ComfyUI imports this module at startup, so it has no heavy imports."""

from dataclasses import astuple, dataclass

from ...host import files
from ...models.rendered_text import word_files

BUILT_IN = "(built in)"
DEFAULT_PAIR_COUNT = 64


@dataclass(frozen=True)
class TrainingConfig:
    """The field names are widget names, and the field order is part of the LoRA's run key."""

    steps: int = 0  # 0 derives the step count from the word count.
    batch_size: int = 12
    rank: int = 32
    learning_rate: float = 4e-3
    keep_weight: float = 3.0
    training_seed: int = 0  # The editor would randomize a widget named `seed` after every run.


@dataclass(frozen=True)
class TrainingSources:
    """File names in the input directory, or `BUILT_IN`. The field names are widget names."""

    words: str = BUILT_IN
    substitutes: str = BUILT_IN
    templates: str = BUILT_IN
    keep_words: str = BUILT_IN

    def get_file_signature(self) -> str:
        """Return a string that changes when one of the files changes."""
        paths = files.list_input_files(word_files.SUFFIXES)
        return " ".join(files.get_file_signature(paths.get(name)) for name in astuple(self))


def list_source_files() -> list[str]:
    """Return the choices of a file widget."""
    return [BUILT_IN, *files.list_input_files(word_files.SUFFIXES)]
