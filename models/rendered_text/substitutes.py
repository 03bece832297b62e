"""Finds benign words with the token count of an offensive word, so that the other tokens keep their positions."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import add, le, sub
from pathlib import Path

TokenCounts = tuple[int, ...]  # One token count per text encoder.
MAX_TOKENS = 64  # Of the replaced text. Bounds the search for a phrase.


def load_bundled_list(name: str) -> list[str]:
    """Return the lines of `<name>.txt` in this package: "templates" or "substitute_words"."""
    return Path(__file__).with_name(f"{name}.txt").read_text(encoding="utf-8").splitlines()


def match_case(word: str, substitute: str) -> str:
    """Return `substitute` in uppercase or capitalized if `word` is."""
    if word.isupper():
        return substitute.upper()
    return substitute[:1].upper() + substitute[1:] if word[:1].isupper() else substitute


class SubstituteFinder:
    def __init__(self, count_tokens: Callable[[str], TokenCounts], words: Sequence[str]) -> None:
        """`words` are the candidates, in order of preference."""
        self._count_tokens = cache(count_tokens)
        self.words = words

    def _generate_phrases(
        self, first_words: dict[TokenCounts, str], word: str, target_counts: TokenCounts
    ) -> Iterator[str]:
        """Yield phrases that start with one of `first_words` and have `target_counts` tokens, shortest first.

        The search adds token counts, because a word after a space has the same tokens in any context.
        """
        words_by_counts: dict[TokenCounts, list[str]] = {}
        for candidate in self.words:
            next_word = candidate.upper() if word.isupper() else candidate
            added_counts = tuple(map(sub, self._count_tokens(f"a {next_word}"), self._count_tokens("a")))
            words_by_counts.setdefault(added_counts, []).append(next_word)
        visited_counts = set(first_words)
        phrases = first_words
        while phrases:
            longer_phrases: dict[TokenCounts, str] = {}
            for phrase_counts, phrase in phrases.items():
                for added_counts, next_words in words_by_counts.items():
                    total_counts = tuple(map(add, phrase_counts, added_counts))
                    next_word = next_words[(phrase.count(" ") + 1) % len(next_words)]
                    extended_phrase = f"{phrase} {next_word}"
                    if total_counts == target_counts:
                        yield extended_phrase
                    elif total_counts not in visited_counts and all(map(le, total_counts, target_counts)):
                        visited_counts.add(total_counts)
                        longer_phrases[total_counts] = extended_phrase
            phrases = longer_phrases

    def find_substitutes(self, word: str, prefix: str = "", suffix: str = "") -> Iterator[str]:
        """Yield the words, then the phrases, that have the token counts of `word` between `prefix` and `suffix`."""
        target_counts = self._count_tokens(prefix + word + suffix)
        first_words: dict[TokenCounts, str] = {}
        for candidate in self.words:
            if candidate.casefold() == word.casefold():
                continue
            substitute = match_case(word, candidate)
            token_counts = self._count_tokens(prefix + substitute + suffix)
            if token_counts == target_counts:
                yield substitute
            else:
                first_words.setdefault(token_counts, substitute)
        if max(map(sub, target_counts, self._count_tokens(prefix + suffix))) > MAX_TOKENS:
            return
        for phrase in self._generate_phrases(first_words, word, target_counts):
            if self._count_tokens(prefix + phrase + suffix) == target_counts:
                yield phrase
