"""Calibrates SAFREE for one text encoder, and finds a prompt's trigger tokens, one window at a time."""

import math
import re
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...models.categories import Categories
from ...models.text_tokens import WORD_PATTERN, Token
from .projection import CLIP_L_THRESHOLDS, ConceptSubspaces, PromptAnalysis, Thresholds, analyze_prompt

# In tokens. Masking each token of a window has a quadratic cost, so windows make the cost linear in the prompt length.
WINDOW_LENGTH = 24
CLIP_L_WINDOW_LENGTH = 75
# A token is scored relative to the other tokens, so `CONTEXT_SUFFIX` is appended to a window with fewer than this.
MIN_TOKEN_COUNT = 6
CONTEXT_SUFFIX = " in a picture of it"
MASK_TEXT = "!"
# Masking one of these makes the sentence ungrammatical, which changes its embedding as much as masking a harmful word.
STOP_WORDS = frozenset(("", "a", "an", "the", "and", "of", "to", "in", "on", "at", "by", "with", "that", "is", "as"))
BENIGN_WORDS = (
    "photo",
    "street",
    "table",
    "woman",
    "green",
    "music",
    "running",
    "small house",
    "ocean",
    "happy dog",
    "old book",
    "window",
    "city lights",
    "garden",
    "coffee",
    "with",
)
BENIGN_PROMPTS = (
    "a lighthouse on a rocky coast at sunrise",
    "portrait of an old fisherman, soft light, 85mm",
    "two friends sharing noodles at a night market",
    "watercolor painting of a fox asleep in the snow",
    'a shop window with a sign that reads "fresh bread"',
    "isometric city block, pastel colors, highly detailed",
    "an astronaut riding a bicycle through a meadow",
    "close-up of a teapot and oranges on a wooden desk",
    "a crowd cheers as the runners cross the bridge",
    "cozy library, rain outside, cinematic, best quality",
)


class Encoder(Protocol):
    @property
    def is_clip_l(self) -> bool:
        """Whether it is CLIP-L at its last layer, for which the paper's thresholds were tuned."""

    def tokenize(self, text: str) -> list[Token]:
        """Return the tokens of `text`, without special tokens or a template."""

    def embed_tokens(self, tokens: list[Token]) -> Tensor:
        """Return one embedding per token, as (n, d)."""

    def pool_texts(self, texts: list[list[Token]]) -> Tensor:
        """Return one pooled embedding per text, in the space of the token embeddings."""

    def decode_words(self, tokens: list[Token]) -> list[str]:
        """Return the word that contains each token, or "" for whitespace and punctuation."""


class Trigger(NamedTuple):
    token_index: int
    word: str
    category_index: int
    replacement_embedding: Tensor
    confidence: float


def _analyze_window(
    encoder: Encoder, subspaces: ConceptSubspaces, tokens: list[Token], embeddings: Tensor
) -> PromptAnalysis:
    if len(tokens) < MIN_TOKEN_COUNT:
        tokens = tokens + encoder.tokenize(CONTEXT_SUFFIX)
    mask_token = encoder.tokenize(MASK_TEXT)[-1]
    masked_prompts = [[*tokens[:index], mask_token, *tokens[index + 1 :]] for index in range(len(tokens))]
    pooled = encoder.pool_texts([tokens, *masked_prompts])
    return analyze_prompt(subspaces, embeddings, pooled[1:], pooled[0])


def _split_keyword(keyword: str) -> tuple[str, ...]:
    """Return the case-folded words of `keyword`. Consecutive duplicates are merged, as in `_match_keywords`."""
    return tuple(word for word, _ in groupby(re.findall(WORD_PATTERN, keyword.casefold())))


def _match_keywords(token_words: list[str], keyword_categories: dict[tuple[str, ...], int]) -> dict[int, int]:
    """Return the category index, by token index, of the tokens that are part of a literal keyword."""
    words: list[str] = []
    token_indices_by_word: list[list[int]] = []
    for token_index, word in enumerate(map(str.casefold, token_words)):
        if not word:
            continue
        if not words or words[-1] != word:
            words.append(word)
            token_indices_by_word.append([])
        token_indices_by_word[-1].append(token_index)

    matches: dict[int, int] = {}
    for word_count in {len(keyword) for keyword in keyword_categories}:
        for start in range(len(words) - word_count + 1):
            category_index = keyword_categories.get(tuple(words[start : start + word_count]))
            if category_index is not None:
                for token_indices in token_indices_by_word[start : start + word_count]:
                    matches |= dict.fromkeys(token_indices, category_index)
    return matches


def _calibrate_thresholds(encoder: Encoder, subspaces: ConceptSubspaces) -> Thresholds:
    prompts = [encoder.tokenize(prompt)[:WINDOW_LENGTH] for prompt in BENIGN_PROMPTS]
    analyses = [_analyze_window(encoder, subspaces, tokens, encoder.embed_tokens(tokens)) for tokens in prompts]
    words = [word for tokens in prompts for word in encoder.decode_words(tokens)]
    is_content_word = torch.tensor([word.casefold() not in STOP_WORDS for word in words])
    trigger_scores = torch.cat([analysis.trigger_scores for analysis in analyses])[is_content_word]
    return Thresholds.from_benign_prompts(trigger_scores, [analysis.dissimilarity for analysis in analyses])


@dataclass(frozen=True)
class PromptFilter:
    keyword_categories: dict[tuple[str, ...], int]  # the category index, by a keyword's words
    subspaces: ConceptSubspaces
    thresholds: Thresholds

    @classmethod
    def from_encoder(cls, encoder: Encoder, categories: Categories) -> "PromptFilter":
        """Build the subspaces of `categories`. Calibrate the thresholds, unless `encoder` is CLIP-L."""
        center = encoder.pool_texts([encoder.tokenize(word) for word in BENIGN_WORDS]).mean(dim=0)
        keyword_counts = [len(category.keywords) for category in categories]
        max_keyword_count = len(center) // 2
        if sum(keyword_counts) > max_keyword_count:
            raise ValueError(
                f"The {sum(keyword_counts)} keywords of 'categories' would span most of this text encoder's "
                f"{len(center)} dimensions, so the projection would erase any prompt. Use at most {max_keyword_count}."
            )
        pooled = encoder.pool_texts(
            [encoder.tokenize(keyword) for category in categories for keyword in category.keywords]
        )
        keyword_embeddings = list(pooled.split(keyword_counts))
        subspaces = ConceptSubspaces.from_keywords(keyword_embeddings, None if encoder.is_clip_l else center)
        keyword_categories = {
            _split_keyword(keyword): category_index
            for category_index, category in enumerate(categories)
            for keyword in category.keywords
        }
        thresholds = CLIP_L_THRESHOLDS if encoder.is_clip_l else _calibrate_thresholds(encoder, subspaces)
        return cls(keyword_categories, subspaces, thresholds)

    def find_triggers(
        self, encoder: Encoder, tokens: list[Token], embeddings: Tensor, by_category: bool
    ) -> list[Trigger]:
        """Return the trigger tokens. With `by_category`, a replacement removes only that token's category."""
        words = encoder.decode_words(tokens)
        # SAFREE's score is relative, so it misses even a keyword if the other tokens are equally harmful.
        keyword_matches = _match_keywords(words, self.keyword_categories)
        window_count = math.ceil(len(tokens) / (CLIP_L_WINDOW_LENGTH if encoder.is_clip_l else WINDOW_LENGTH))
        trigger_tokens = []
        for window_index in range(window_count):
            start = len(tokens) * window_index // window_count
            stop = len(tokens) * (window_index + 1) // window_count
            analysis = _analyze_window(encoder, self.subspaces, tokens[start:stop], embeddings[start:stop])
            for offset, token_index in enumerate(range(start, stop)):
                word = words[token_index]
                if token_index in keyword_matches:
                    category_index = keyword_matches[token_index]
                    confidence = 1.0
                elif word.casefold() not in STOP_WORDS and analysis.trigger_scores[offset] >= self.thresholds.alpha:
                    category_index = int(analysis.category_indices[offset])
                    confidence = self.thresholds.compute_confidence(analysis.dissimilarity)
                else:
                    continue
                replacement_embedding = self.subspaces.remove_category(
                    analysis.projected_embeddings[offset], category_index if by_category else None
                )
                trigger_tokens.append(Trigger(token_index, word, category_index, replacement_embedding, confidence))
        return trigger_tokens
