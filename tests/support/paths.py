"""Where the tests' own files are."""

from pathlib import Path

SUPPORT_DIRECTORY = Path(__file__).parent
TESTS_DIRECTORY = SUPPORT_DIRECTORY.parent
DATA_DIRECTORY = TESTS_DIRECTORY / "data"
