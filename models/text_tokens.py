"""Types and patterns for a text encoder's tokens."""

from typing import Any

Token = Any  # A token id, or the embedding tensor of a textual inversion.
WORD_PATTERN = r"\w+(?:-\w+)*"
