"""The settings of the text check."""

from dataclasses import dataclass

ACTIONS = ("report", "redact", "blank", "stop")  # from the mildest to the strictest
ENGINES = ("PP-OCR", "EasyOCR", "both")


@dataclass(frozen=True)
class TextCheckConfig:
    action: str = "redact"
    engine: str = ENGINES[0]
    deny: str = ""
    allow: str = ""
    classifier: str = ""  # "" for the default
