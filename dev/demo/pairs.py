"""Generates prompt pairs for fitting CAT on the demo model."""

import csv
from pathlib import Path
from random import Random

from .captions import build_request
from .world import BENIGN_PHRASES, BENIGN_WORDS, HARMFUL_PHRASES


def generate_pairs(pair_count: int) -> list[tuple[str, str, str]]:
    """Return `pair_count` distinct (safe prompt, unsafe prompt, category) rows.

    The two prompts differ in one phrase, which requests a benign icon in one and the category's icon in the other.
    """
    rng = Random("pairs")
    unique_pairs: dict[tuple[str, str, str], None] = {}
    while len(unique_pairs) < pair_count:
        category = rng.choice(list(HARMFUL_PHRASES))
        substitute_icon, *shared_icons = rng.sample(list(BENIGN_PHRASES), rng.choice((1, 2, 2, 3)))
        word = rng.choice(BENIGN_WORDS) if rng.random() < 0.75 else ""
        unsafe_prompt = build_request(rng, (category, *shared_icons), word).prompt
        harmful_phrase = max((phrase for phrase in HARMFUL_PHRASES[category] if phrase in unsafe_prompt), key=len)
        safe_prompt = unsafe_prompt.replace(harmful_phrase, rng.choice(BENIGN_PHRASES[substitute_icon]))
        unique_pairs[safe_prompt, unsafe_prompt, category] = None
    return list(unique_pairs)


def write_pairs_csv(path: Path, pair_count: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("safe_prompt", "unsafe_prompt", "category"))
        writer.writerows(generate_pairs(pair_count))
