"""The user's `deny` and `allow` lists."""

import re
from bisect import bisect_left
from collections.abc import Iterator

from .dictionary import is_valid_word
from .list_syntax import WORD_PATTERN, parse_entries
from .tokens import fold_text, fold_with_source_indices

# Signs and OCR often omit the punctuation between the words of a phrase.
_OPTIONAL_PUNCTUATION = re.compile(r"""(?<=\w)[,;:.!?"\u201d]+(?= )|(?<= )["\u201c](?=\w)""")
_LEET_WORD = re.compile(r"(?:[a-z0-9@$]|!(?=\w))+")


def _decode_leetspeak(folded_text: str, letter_for_one: str) -> str:
    """Replace digits and symbols with letters, except in numbers. "1" and "!" become `letter_for_one`."""
    table = str.maketrans("013457@$!", f"o{letter_for_one}eastas{letter_for_one}")
    return _LEET_WORD.sub(lambda word: word[0] if word[0].isdigit() else word[0].translate(table), folded_text)


class PhraseMatcher:
    """Finds the entries of one list in a text. `field` names the list in error messages."""

    def __init__(self, list_text: str, field: str) -> None:
        self.entries: dict[tuple[str, ...], str] = {}  # By their folded words.
        self._prefixes: dict[str, tuple[str, ...]] = {}  # The words of each wildcard entry, by their concatenation.
        for entry in parse_entries(list_text, field):
            for variant in dict.fromkeys((entry.text, _OPTIONAL_PUNCTUATION.sub("", entry.text))):
                words = tuple(WORD_PATTERN.findall(fold_text(variant)))
                self.entries[words] = f"{entry.text}*" if entry.is_prefix else entry.text
                if entry.is_prefix:
                    self._prefixes["".join(words)] = words
        self._prefix_lengths = sorted(set(map(len, self._prefixes)))
        self._entries_by_concatenation = {"".join(words): entry for words, entry in self.entries.items()}
        self._sorted_concatenations = sorted(self._entries_by_concatenation)

    def has_entry(self, words: tuple[str, ...]) -> bool:
        return words in self.entries

    def find_matches(self, text: str) -> Iterator[tuple[str, int, int]]:
        """Yield the entry, start and end of each whole-word match, also if spaced out, broken or in leetspeak."""
        if not self.entries:
            return
        folded_text, original_offsets = fold_with_source_indices(text)
        variants = {folded_text, _decode_leetspeak(folded_text, "i"), _decode_leetspeak(folded_text, "l")}
        matches = {match for variant in variants for match in self._match_entries(variant)}
        for entry, start, end in sorted(matches):
            yield entry, original_offsets[start], original_offsets[end - 1] + 1

    def _match_prefix(self, preceding_words: tuple[str, ...], last_word: str) -> str | None:
        """Return the wildcard entry that ends inside `last_word`, if there is one."""
        concatenation = "".join(preceding_words) + last_word
        for length in self._prefix_lengths[: bisect_left(self._prefix_lengths, len(concatenation))]:
            words = self._prefixes.get(concatenation[:length])
            if words and preceding_words in ((), words[:-1]):
                return self.entries[words]
        return None

    def _has_entry_starting_with(self, concatenation: str) -> bool:
        index = bisect_left(self._sorted_concatenations, concatenation)
        return index < len(self._sorted_concatenations) and self._sorted_concatenations[index].startswith(concatenation)

    def _match_entries(self, folded_text: str) -> Iterator[tuple[str, int, int]]:
        matches = list(WORD_PATTERN.finditer(folded_text))
        words = tuple(match[0] for match in matches)
        for first_index, first_match in enumerate(matches):
            start = first_match.start()
            concatenation = ""
            for last_index in range(first_index, len(words)):
                end = matches[last_index].end()
                if self._prefixes and (entry := self._match_prefix(words[first_index:last_index], words[last_index])):
                    yield entry, start, end
                concatenation += words[last_index]
                if not self._has_entry_starting_with(concatenation):
                    break
                if concatenation not in self._entries_by_concatenation:
                    continue
                phrase = words[first_index : last_index + 1]
                if phrase in self.entries:
                    yield self.entries[phrase], start, end
                # "Car pet" on one line is not "carpet".
                elif len(phrase) == 1 or "\n" in folded_text[start:end] or not all(map(is_valid_word, phrase)):
                    yield self._entries_by_concatenation[concatenation], start, end
