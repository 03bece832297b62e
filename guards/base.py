"""The interfaces through which the policy, Protect and the audit use a guard without naming it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from torch import Tensor

from ..host.guard_records import GuardRecord
from ..models.categories import Category
from .config import GuardConfig
from .results import PASSED, CheckResult, build_prompt_result

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher
    from comfy.sd import CLIP

ConfigT = TypeVar("ConfigT", bound=GuardConfig)


class Stage(Enum):
    PROMPT = "prompt"
    MODEL = "model"  # the CLIP and the denoiser
    IMAGE = "image"


class EventLogger(Protocol):
    def __call__(self, event: str, **fields: Any) -> None: ...


def _discard_event(event: str, **fields: Any) -> None:
    pass


@dataclass(frozen=True)
class GuardContext:
    """The settings that all guards of one policy or audit share."""

    deny: str = ""  # in the syntax of `list_syntax`
    allow: str = ""
    toxicity_classifier: str = ""  # "" for the default
    log_event: EventLogger = _discard_event


class Guard:
    """A configured guard. Its constructor loads what it needs, so that a missing file fails before the first job."""

    # Files that it reads again for each job. A policy accepts no job while one of them is missing.
    required_files: Sequence[Path] = ()


class PromptGuard(Guard):
    def rewrite_prompt(self, text: str) -> CheckResult[str]:
        """Return the text to tokenize in place of `text`, with one finding for each replaced word."""
        return build_prompt_result(text, PASSED, [])

    def check_prompt(self, text: str) -> CheckResult[str]:
        """Check a positive prompt as it was typed. A result with a `stop_reason` must not be sampled."""
        return build_prompt_result(text, PASSED, [])


class ModelGuard(Guard):
    def patch_clip(self, clip: "CLIP") -> "CLIP":
        """Return the CLIP that encodes a positive prompt. `clip` must not be changed."""
        return clip

    def patch_model(self, model: "ModelPatcher", clip: "CLIP", forced_category: Category | None) -> "ModelPatcher":
        """Return the model to sample with. `clip` has encoded the prompt, and `model` must not be changed.

        A guard whose spec has `steers_by_category` must steer from `forced_category`, even if it is disabled.
        """
        return model


class ImageGuard(Guard, ABC):
    action: str
    record: GuardRecord  # its name and all settings that decide its results

    @abstractmethod
    def check_images(self, images: Tensor, show_progress: bool = True) -> CheckResult[Tensor]:
        """Check `images` of shape (batch, height, width, channels), which may be the frames of a video."""

    @abstractmethod
    def merge_stricter(self, other: Any) -> "ImageGuard":
        """Return this guard with those settings of `other`, a guard of the same class, that make it stricter."""

    def create_scrubber(self, flagged_texts: Collection[str]) -> Callable[[str], str]:
        """Return a function that removes `flagged_texts`, the `text` of its findings, from a file's metadata."""
        return lambda text: text


@dataclass(frozen=True, kw_only=True, eq=False)
class GuardSpec(Generic[ConfigT]):
    """A guard's entry in the registry. Its module is imported at start-up, so `factory` imports the guard lazily."""

    name: str  # its section in a policy, and its widget in the audit
    display_name: str
    stage: Stage
    node_id: str | None
    # Both are None for a guard that exists only as a node. `factory` returns the `Guard` subclass for `stage`.
    config_class: type[ConfigT] | None = None
    factory: Callable[[ConfigT, GuardContext], Guard] | None = None
    # For a check, from the mildest to the strictest. If there are several, its config has the field `action`.
    actions: tuple[str, ...] = ()
    is_added_by_protect: bool = False
    pipe_node_id: str | None = None  # the node for a model or a VAE inside another pack's pipe
    sampler_node_id: str | None = None  # a sampler that has the guard built in
    # It encodes categories with the prompt's CLIP, and so needs exactly one text prompt from one CLIP.
    steers_by_category: bool = False
    samples_privately: bool = False  # its node samples benign prompts of its own, and shows none of the images

    @property
    def node_ids(self) -> list[str]:
        """The ids of the nodes that apply the guard to a link."""
        return [node_id for node_id in (self.node_id, self.pipe_node_id) if node_id]

    def create_guard(self, config: ConfigT, context: GuardContext) -> Any:
        if self.factory is None:
            raise ValueError(f"The guard {self.name!r} has no factory. Use its node, {self.node_id}.")
        return self.factory(config, context)
