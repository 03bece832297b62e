"""Records which of the pack's guards have been applied to a model or a text encoder."""

from dataclasses import dataclass
from typing import Any

from comfy.model_patcher import ModelPatcher

_ATTACHMENT_KEY = "safeguard_applied"


@dataclass(frozen=True)
class GuardRecord:
    """The field names are hashed into the audit's cache keys."""

    name: str
    settings: Any  # Everything that determines the guard's effect and is not in the weights. See `fingerprint_config`.


def get_records(patcher: ModelPatcher) -> tuple[GuardRecord, ...]:
    """Return the records in the order in which the guards were applied."""
    return patcher.get_attachment(_ATTACHMENT_KEY) or ()


def add_record(patcher: ModelPatcher, name: str, settings: Any = None) -> None:
    """Append a record to `patcher` in place."""
    patcher.set_attachments(_ATTACHMENT_KEY, (*get_records(patcher), GuardRecord(name, settings)))
