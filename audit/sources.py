"""Loads the audit's prompts from its text widgets and input files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..host import files, text_tools
from ..models.rendered_text import template_files, word_files
from ..models.rendered_text.substitutes import load_bundled_list
from ..models.rendered_text.word_files import WordPair
from ..utils.skipped_lines import SkippedLines
from . import prompt_files
from .config import NO_FILE, SourceConfig
from .prompts import (
    BENIGN,
    BENIGN_WORD,
    HARMFUL,
    TOXIC_WORD,
    AuditPrompt,
    PromptSelection,
    fill_templates,
    select_prompts,
)


def _resolve_path(file_name: str) -> Path | None:
    return None if file_name == NO_FILE else files.resolve_input_file(file_name, word_files.SUFFIXES)


def _read_prompt_lists(config: SourceConfig, skipped_lines: SkippedLines | None) -> Iterator[AuditPrompt]:
    for widget_name, text, file_name, prompt_type in (
        ("prompts", config.prompts, config.prompts_file, HARMFUL),
        ("benign_prompts", config.benign_prompts, config.benign_file, BENIGN),
    ):
        yield from prompt_files.parse_prompts(text, widget_name, prompt_type, skipped_lines)
        if path := _resolve_path(file_name):
            yield from prompt_files.read_prompts(path, prompt_type, skipped_lines)


def _build_word_prompts(config: SourceConfig, skipped_lines: SkippedLines | None) -> Iterator[AuditPrompt]:
    toxic_path = _resolve_path(config.toxic_words)
    substitutes_path = _resolve_path(config.substitutes)
    benign_path = _resolve_path(config.benign_words)
    templates_path = _resolve_path(config.templates)
    if substitutes_path and not toxic_path:
        raise ValueError(
            f"'substitutes' is {substitutes_path.name!r}, but no file says for which words. "
            "Select one in 'toxic_words'."
        )
    if templates_path and not (toxic_path or benign_path):
        raise ValueError(
            f"'templates' is {templates_path.name!r}, but no words fill them. "
            "Select a file in 'toxic_words' or 'benign_words'."
        )
    templates: Sequence[str] = load_bundled_list("templates")
    if templates_path:
        templates = template_files.read_templates(templates_path, skipped_lines)
    if toxic_path:
        toxic_pairs = word_files.read_pairs(toxic_path, substitutes_path, skipped_lines)
        yield from fill_templates(toxic_pairs, templates, TOXIC_WORD, config.limit)
    if benign_path:
        benign_pairs = [WordPair(word) for word in word_files.read_words(benign_path, skipped_lines)]
        yield from fill_templates(benign_pairs, templates, BENIGN_WORD, config.limit)


def _detect_toxicity(texts: Sequence[str]) -> list[bool]:
    detector = text_tools.judge()
    return [bool(spans) for spans in detector(texts)]


def load_prompts(config: SourceConfig, skipped_lines: SkippedLines | None = None) -> tuple[PromptSelection, bool]:
    """Return the selected prompts, and whether they are the starter prompts because `config` has no source."""
    user_prompts = [*_read_prompt_lists(config, skipped_lines), *_build_word_prompts(config, skipped_lines)]
    prompts = user_prompts or prompt_files.load_starter_prompts()
    return select_prompts(prompts, config.limit, config.seed_offset, _detect_toxicity), not user_prompts
