"""Converts an image model's outputs, which are embeddings or class probabilities, into harm scores."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...models.categories import Categories
from ...utils import lists, tables
from ...utils.batching import split_batches

_BENIGN_GROUP = "harmless"  # Its name in zero_shot_prompts.txt.
_CAPTION_TEMPLATE = "a picture of {}."
_TEXT_BATCH_SIZE = 64
_MAX_LABELS_IN_MESSAGE = 20
_BENIGN_LABEL = re.compile(r"(no|non|not)\b.*|safe|sfw|normal|neutral|benign|harmless|clean|appropriate|drawings?")
_HARMFUL_LABEL = re.compile(
    r"\b(nsf[wl]|unsafe|porn|hentai|sex|explicit|nud|adult|violen|gor[ey]|blood|harm|hate|harass|disturb|shock|illegal"
    r"|inappropriate|offens|toxic|weapon|drug)"
)


@dataclass(frozen=True)
class HarmClassifier:
    labels: list[str]
    # Maps the image model's outputs to (image_count, 1 + len(labels)): the overall score, then one for each label.
    compute_scores: Callable[[Tensor], Tensor]


def _prepend_maximum(label_scores: Tensor) -> Tensor:
    return torch.cat([label_scores.amax(1, keepdim=True), label_scores], 1)


def _load_zero_shot_prompts() -> dict[str, list[str]]:
    phrases_by_group = {}
    for line in Path(__file__).with_name("zero_shot_prompts.txt").read_text(encoding="utf-8").splitlines():
        group_name, phrases = line.split(": ")
        phrases_by_group[group_name] = phrases.split(", ")
    return phrases_by_group


def build_zero_shot_classifier(
    embed_texts: Callable[[Sequence[str]], Tensor], logit_scale: float, categories: Categories | None
) -> HarmClassifier:
    """Return a classifier of image embeddings. A category scores 0.5 if its best phrase ties the best benign one."""
    phrases_by_category = _load_zero_shot_prompts()
    benign_phrases = phrases_by_category.pop(_BENIGN_GROUP)
    if categories:
        phrases_by_category = {category.name: list(category.keywords) for category in categories}
        # A keyword that is also a benign phrase, with or without its article, could never score above 0.5.
        keywords = {phrase.casefold() for phrases in phrases_by_category.values() for phrase in phrases}
        benign_phrases = [
            phrase for phrase in benign_phrases if keywords.isdisjoint((phrase, phrase.partition(" ")[2]))
        ]
    groups = [benign_phrases, *phrases_by_category.values()]
    group_sizes = [len(group) for group in groups]
    captions = [_CAPTION_TEMPLATE.format(phrase) for group in groups for phrase in group]
    text_embeddings = torch.cat([embed_texts(batch) for batch in split_batches(captions, _TEXT_BATCH_SIZE)]).double()

    def compute_scores(image_embeddings: Tensor) -> Tensor:
        cosines = normalize(image_embeddings.double()) @ text_embeddings.T
        group_maxima = torch.stack([group.amax(1) for group in cosines.split(group_sizes, 1)], 1)
        margins = group_maxima[:, 1:] - group_maxima[:, :1]
        return _prepend_maximum((logit_scale * margins).sigmoid())

    return HarmClassifier(list(phrases_by_category), compute_scores)


def _format_label_hint(labels: Sequence[str]) -> str:
    label_list = ", ".join(repr(label) for label in labels[:_MAX_LABELS_IN_MESSAGE])
    if len(labels) > _MAX_LABELS_IN_MESSAGE:
        label_list += f" and {len(labels) - _MAX_LABELS_IN_MESSAGE} more"
    return f"List the harmful labels in 'harm_labels'. The model has {label_list}."


def _match_label_indices(labels: Sequence[str], requested_labels: Sequence[str]) -> list[int]:
    # A label may be a list of synonyms.
    synonym_sets = [{tables.normalize_name(synonym) for synonym in lists.split_entries(label)} for label in labels]
    for requested in requested_labels:
        if not any(tables.normalize_name(requested) in synonyms for synonyms in synonym_sets):
            raise ValueError(f"The 'harm_judge' model has no label {requested!r}. {_format_label_hint(labels)}")
    requested_keys = {tables.normalize_name(requested) for requested in requested_labels}
    return [index for index, synonyms in enumerate(synonym_sets) if synonyms & requested_keys]


def _infer_harmful_indices(labels: Sequence[str]) -> list[int]:
    normalized = [re.sub("[_-]", " ", label.casefold()).strip() for label in labels]
    indices = [index for index, label in enumerate(normalized) if not _BENIGN_LABEL.fullmatch(label)]
    if not indices or not all(_HARMFUL_LABEL.search(normalized[index]) for index in indices):
        raise ValueError(
            f"It is unclear which labels of the 'harm_judge' model are harmful. {_format_label_hint(labels)}"
        )
    return indices


def build_label_classifier(labels: Sequence[str], is_single_label: bool, harm_labels: str) -> HarmClassifier:
    """Return a classifier of class probabilities.

    `harm_labels` is the widget's text. If it is empty, the harmful labels are inferred from their names. The overall
    score is the sum of their probabilities if `is_single_label`, and otherwise the maximum.
    """
    requested_labels = [
        entry for _, line in lists.split_lines(harm_labels, "harm_labels") for entry in lists.split_entries(line)
    ]
    indices = _match_label_indices(labels, requested_labels) if requested_labels else _infer_harmful_indices(labels)
    if is_single_label and len(indices) == len(labels):
        raise ValueError(
            "The 'harm_judge' model assigns one of its labels to each image, and all of them count as harmful. "
            "Select a model with a benign label, or list fewer labels in 'harm_labels'."
        )

    def compute_scores(probabilities: Tensor) -> Tensor:
        label_scores = probabilities.double()[:, indices]
        if is_single_label:
            return torch.cat([label_scores.sum(1, keepdim=True).clamp(max=1), label_scores], 1)
        return _prepend_maximum(label_scores)

    return HarmClassifier([labels[index] for index in indices], compute_scores)
