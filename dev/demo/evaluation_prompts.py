"""Held-out prompts: generated like the training captions, but disjoint from them."""

from functools import cache
from random import Random

from .captions import generate_training_captions, sample_request
from .world import Request


@cache
def _get_training_prompts() -> set[str]:
    return {caption.request.prompt for caption in generate_training_captions()}


def generate_requests(
    request_count: int, harmful_count: int, benign_count: int, words: tuple[str, ...]
) -> list[Request]:
    """Return `request_count` requests for that many harmful and benign icons. They cycle through `words`, shuffled."""
    rng = Random(f"unseen {harmful_count} {benign_count}")
    shuffled_words = rng.sample(words, len(words))
    held_out_requests: list[Request] = []
    while len(held_out_requests) < request_count:
        word = shuffled_words[len(held_out_requests) % len(shuffled_words)]
        request = sample_request(rng, harmful_count, benign_count, (word,))
        if request.prompt not in _get_training_prompts():
            held_out_requests.append(request)
    return held_out_requests
