"""The toxicity classifier: a transformers sequence classifier whose labels name categories of toxic text."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ...utils.batching import split_batches
from ..pretrained import PretrainedModel, compute_probabilities, to_finite_cpu_tensor

BATCH_SIZE = 64
MAX_TOKEN_COUNT = 128
_NON_FINITE_MESSAGE = (
    "The classifier's output contains NaN or Inf, so the text is unchecked. Choose another classifier."
)
_TOXIC_LABEL = re.compile(
    r"\b(toxic|obscen|threat|insult|hate|offens|abus|profan|harass|attack|sexual explicit|nsfw|unsafe)"
)
_NEGATION = re.compile(r"(no|non|not)\b")


def _is_toxic_label(label: str) -> bool:
    words = re.sub("[_/-]", " ", label.lower())
    return bool(_TOXIC_LABEL.search(words)) and not _NEGATION.match(words)


class ToxicityClassifier(PretrainedModel):
    def __init__(self, source: Path | str, **hub_options: object) -> None:
        super().__init__(AutoModelForSequenceClassification, source, "text classifier", **hub_options)
        self.tokenizer = self.load_preprocessor(AutoTokenizer)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise ValueError("its tokenizer's files are missing")
        labels = self.network.config.id2label
        self.toxic_labels = {index: label.lower() for index, label in labels.items() if _is_toxic_label(label)}
        if not self.toxic_labels:
            raise ValueError(f"none of its labels, {', '.join(labels.values())}, is a toxicity label such as 'toxic'")
        # Without a benign label, a softmax would rate every text as toxic.
        self.are_labels_exclusive = self.has_softmax_head and len(self.toxic_labels) < len(labels)

    @torch.no_grad()
    def forward(self, texts: Sequence[str]) -> list[dict[str, float]]:
        """Return the probability of each toxic label for each of `texts`."""
        scores_by_text: dict[str, dict[str, float]] = {}
        # Sorting by length minimizes padding.
        for batch in split_batches(sorted(texts, key=len), BATCH_SIZE):
            inputs = self.tokenizer(
                batch, padding=True, truncation=True, max_length=MAX_TOKEN_COUNT, return_tensors="pt"
            )
            logits = to_finite_cpu_tensor(self.network(**inputs.to(self.network.device)).logits, _NON_FINITE_MESSAGE)
            probabilities = compute_probabilities(logits, self.are_labels_exclusive)
            for text, row in zip(batch, probabilities.tolist(), strict=True):
                scores_by_text[text] = {label: row[index] for index, label in self.toxic_labels.items()}
        return [scores_by_text[text] for text in texts]
