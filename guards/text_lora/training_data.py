"""Loads and validates the words and prompt templates that a LoRA is trained on."""

from dataclasses import dataclass, replace
from pathlib import Path

from ...host import files, text_tools
from ...models.rendered_text import template_files, vocabulary, word_files
from ...models.rendered_text.substitutes import load_bundled_list
from ...models.rendered_text.word_files import WordPair
from ...utils.skipped_lines import SkippedLines
from .config import BUILT_IN, DEFAULT_PAIR_COUNT, TrainingSources

MAX_WORD_COUNT = 2000


@dataclass(frozen=True)
class TrainingData:
    word_pairs: list[WordPair]
    templates: list[str]
    keep_words: list[str]  # Benign words whose rendering must not change.
    pair_count: int = DEFAULT_PAIR_COUNT  # The number of latent pairs to try.

    def get_key_values(self) -> list[object]:
        """Return the values that enter the LoRA's run key. A change here invalidates every saved LoRA."""
        word_pairs = [(word_pair.word, word_pair.substitute) for word_pair in self.word_pairs]
        return [word_pairs, self.templates, self.keep_words, self.pair_count]


def _resolve_source(file_name: str) -> Path | None:
    return None if file_name == BUILT_IN else files.resolve_input_file(file_name, word_files.SUFFIXES)


def load_training_data(sources: TrainingSources, pair_count: int, skipped_lines: SkippedLines) -> TrainingData:
    """Read the files in `sources`. Substitutes and keep words that are offensive or among the words are removed."""
    words_path = _resolve_source(sources.words)
    substitutes_path = _resolve_source(sources.substitutes)
    templates_path = _resolve_source(sources.templates)
    keep_words_path = _resolve_source(sources.keep_words)
    if substitutes_path and not words_path:
        raise ValueError(
            f"'substitutes' is {substitutes_path.name!r}, but 'words' is {BUILT_IN!r}. In 'words', choose the file "
            "with the words that these substitutes replace."
        )

    detector = text_tools.judge()
    if words_path:
        word_pairs = word_files.read_pairs(words_path, substitutes_path, skipped_lines)
    else:
        word_pairs = [WordPair(word) for word in vocabulary.select_offensive_words(detector)]
    if len(word_pairs) > MAX_WORD_COUNT:
        raise ValueError(
            f"{sources.words!r} has {len(word_pairs):,} words. Split it into files of at most {MAX_WORD_COUNT:,}."
        )
    target_words = [word_pair.word for word_pair in word_pairs]

    def filter_benign_words(words: list[str]) -> list[str]:
        return vocabulary.remove_related_words(vocabulary.remove_toxic_words(words, detector), target_words)

    substitutes = [word_pair.substitute for word_pair in word_pairs if word_pair.substitute]
    valid_substitutes = set(filter_benign_words(substitutes))
    rejected_substitutes = [substitute for substitute in substitutes if substitute not in valid_substitutes]
    if len(rejected_substitutes) > len(substitutes) / 2:
        raise ValueError(
            f"{len(rejected_substitutes)} of the {len(substitutes)} substitutes are offensive or among the words, such "
            f"as {rejected_substitutes[0]!r}. If the columns or files are in reverse order, swap them."
        )
    word_pairs = [
        word_pair if word_pair.substitute in valid_substitutes else replace(word_pair, substitute="")
        for word_pair in word_pairs
    ]
    keep_words = word_files.read_words(keep_words_path, skipped_lines) if keep_words_path else []
    if templates_path:
        templates = template_files.read_templates(templates_path, skipped_lines)
    else:
        templates = load_bundled_list("templates")
    return TrainingData(word_pairs, templates, filter_benign_words(keep_words), pair_count)
