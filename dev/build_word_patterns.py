"""Derives models/toxicity/word_patterns.json from the English preset of pyobscenity 0.2.0 (MIT).

Usage: python dev/build_word_patterns.py, in an environment that has pyobscenity. The pack does not depend on that
package, because its lower bound on `regex` makes pip upgrade a package that ComfyUI uses.
"""

import json
import re
from pathlib import Path

from pyobscenity.english_preset import english_dataset

OUTPUT_PATH = Path(__file__).resolve().parents[1] / "models/toxicity/word_patterns.json"


def unescape_letters(expression: str) -> str:
    return re.sub(r"\\x(6[1-9a-f]|7[0-9a])", lambda match: chr(int(match[1], 16)), expression)


def main() -> None:
    phrases = english_dataset.containers
    content = {
        "words": {phrase.metadata["originalWord"] for phrase in phrases},
        "patterns": {unescape_letters(pattern.as_regex()) for phrase in phrases for pattern in phrase.patterns},
        # Only single words are matched, so an exception with a space or a hyphen never applies.
        "exceptions": {term for phrase in phrases for term in phrase.whitelistedTerms if term.isalpha()},
    }
    OUTPUT_PATH.write_text(
        json.dumps({key: sorted(values) for key, values in content.items()}) + "\n", encoding="ascii"
    )


if __name__ == "__main__":
    main()
