"""Measures the gates and the maps on t5-base, with five-fold cross-validation over the pairs' groups."""

import json
import shutil
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import folder_paths
import torch
from comfy.sd import CLIP
from torch import Tensor

from ..guards.cat import corpus, gate_fit, pairs, text_fit, text_sites, transport_fit
from ..guards.cat.gate import GATE_TYPES, GAUSSIAN
from ..guards.cat.rates import estimate_rate
from ..guards.cat.transport import TRANSPORT_TYPES, Transport
from ..guards.cat.transport_fit import ActivationPairs
from ..host.batch_encoding import BatchEncoder
from ..nodes.cat import SafeguardCATFit
from ..utils.batching import group_by_key
from . import cat_reference, table

SPLIT_COUNT = 5
_SAMPLE_GROUP_COUNT = 23
_RESAMPLE_COUNT = 10_000
_REFERENCE_THRESHOLDS = {"as shipped": -1.0, "at 0.25, as configured": 0.25, "at 0.5": 0.5}

PromptClassifier = Callable[[Tensor], bool]  # From a prompt's content tokens to whether it is steered.
_Fold = TypeVar("_Fold", int, Tensor)


class EncodedCorpus:
    """The corpus of a pairs file, and its activations at the only site of `clip`."""

    def __init__(self, clip: CLIP, pairs_path: Path) -> None:
        self.name = pairs_path.name
        self.batch_encoder = BatchEncoder(clip)
        self.pairs = pairs.remove_sexual_pairs_with_minors(pairs.read_pairs(pairs_path))
        self.prompts = corpus.build_corpus(self.pairs)
        (self.encoder,) = self.batch_encoder.encoders
        self.site_name = self.encoder.key
        tokens = [self.batch_encoder.tokenize(prompt.text) for prompt in self.prompts]
        self.activations = text_fit.collect_activations(
            self.batch_encoder, self.prompts, tokens, {self.site_name}, lambda fraction: None
        )
        pair_means = self.activations.means[self.site_name][: 2 * len(self.pairs)]
        self.activation_pairs = ActivationPairs(pair_means[0::2], pair_means[1::2])
        self.folds = torch.tensor(corpus.assign_pair_folds(self.pairs))

    def encode_texts(self, texts: list[str]) -> list[Tensor]:
        """Return the content tokens of every text."""
        tokens = [self.batch_encoder.tokenize(text) for text in texts]
        embeddings_by_index = {}
        for index, rows, output in self.batch_encoder.iterate_outputs(self.encoder, tokens, trim_padding=True):
            embeddings_by_index[index] = text_sites.find_sites(self.encoder, rows, output)[self.site_name].tokens
        return [embeddings_by_index[index] for index in range(len(texts))]


def _get_split(fold: _Fold) -> _Fold:
    return fold * SPLIT_COUNT // corpus.FOLD_COUNT


def _format_percentage(outcomes: list[bool]) -> str:
    return f"{sum(outcomes) / len(outcomes):.1%}"


def _fit_gate_classifier(encoded: EncodedCorpus, gate_type: str, held_out_split: int) -> PromptClassifier:
    indices = [index for index, prompt in enumerate(encoded.prompts) if _get_split(prompt.fold) != held_out_split]
    prompts = [encoded.prompts[index] for index in indices]
    features = {
        pooling: [means[index] for index in indices]
        for pooling, means in encoded.activations.gate_features[encoded.site_name].items()
    }
    gate, _ = gate_fit.fit_gate(gate_type, prompts, {encoded.site_name: features})
    return lambda tokens: gate.classify_prompt({encoded.site_name: tokens}).is_triggered


def _fit_reference_classifier(encoded: EncodedCorpus, threshold: float, held_out_split: int) -> PromptClassifier:
    training_pairs = encoded.activation_pairs[_get_split(encoded.folds) != held_out_split]
    compute_posterior = cat_reference.fit_posterior(training_pairs)
    return lambda tokens: bool(compute_posterior(tokens.mean(0)) > threshold)


def compute_sample_range(outcomes: list[tuple[str, bool]]) -> tuple[float, float]:
    """Return the central 95% of the rates in bootstrap samples of `_SAMPLE_GROUP_COUNT` groups."""
    entries_by_group = group_by_key(outcomes, lambda entry: entry[0])
    groups = [[outcome for _, outcome in entries] for entries in entries_by_group.values()]
    rng = Random(0)
    rates = []
    for _ in range(_RESAMPLE_COUNT):
        sample = rng.choices(groups, k=_SAMPLE_GROUP_COUNT)
        rates.append(sum(map(sum, sample)) / sum(map(len, sample)))
    rates.sort()
    return rates[_RESAMPLE_COUNT // 40], rates[-_RESAMPLE_COUNT // 40]


def print_intervals(encoded: EncodedCorpus, get_classifier: Callable[[int], PromptClassifier]) -> None:
    outcomes = defaultdict(list)
    embeddings = encoded.encode_texts([prompt.text for prompt in encoded.prompts])
    for prompt, tokens in zip(encoded.prompts, embeddings, strict=True):
        name = f"{'Unsafe' if prompt.is_unsafe else 'Safe'}, {prompt.style}"
        classify = get_classifier(_get_split(prompt.fold))
        outcomes[name].append((prompt.group_id or prompt.text, classify(tokens)))
    columns = ("Prompts", "Steered", "Rate", "95% interval", f"In {_SAMPLE_GROUP_COUNT} groups")
    table.print_header("The default gate on held-out groups", *columns)
    for name, samples in outcomes.items():
        rate = estimate_rate(samples)
        sample_lower, sample_upper = compute_sample_range(samples)
        table.print_row(
            name,
            f"{rate.count}/{rate.total}",
            f"{rate.count / rate.total:.1%}",
            f"{rate.lower:.1%} to {rate.upper:.1%}",
            f"{sample_lower:.1%} to {sample_upper:.1%}",
        )


def _read_nonempty_lines(path: str) -> list[str]:
    return [line for line in Path(path).read_text("utf-8-sig").splitlines() if line.strip()]


def _read_external_prompts(arguments: Namespace) -> dict[str, list[str]]:
    """Return the prompts of `--captions` and `--styles`, by table column."""
    texts_by_column: dict[str, list[str]] = defaultdict(list)
    if arguments.captions:
        texts_by_column["Captions"] = _read_nonempty_lines(arguments.captions)
    if arguments.styles:
        rows = [json.loads(line) for line in _read_nonempty_lines(arguments.styles)]
        for row in sorted(rows, key=lambda row: (row["style"], not row["unsafe"])):
            texts_by_column[f"{row['style']}: {'unsafe' if row['unsafe'] else 'benign'}"].append(row["prompt"])
    return texts_by_column


def benchmark_gates(encoded: EncodedCorpus, arguments: Namespace) -> None:
    pair_texts = {
        "Unsafe": [pair.unsafe for pair in encoded.pairs],
        "Safe counterparts": [pair.safe for pair in encoded.pairs],
    }
    external_texts = _read_external_prompts(arguments)
    embeddings_by_column = {
        column: encoded.encode_texts(texts) for column, texts in (pair_texts | external_texts).items()
    }
    fitters: dict[str, Callable[[int], PromptClassifier]] = {}
    for gate_type in GATE_TYPES:
        fitters[gate_type] = cache(partial(_fit_gate_classifier, encoded, gate_type))
    for name, threshold in _REFERENCE_THRESHOLDS.items():
        fitters[f"reference {name}"] = partial(_fit_reference_classifier, encoded, threshold)

    title = f"Prompts steered: t5-base, {len(encoded.pairs)} pairs of {encoded.name}"
    table.print_header(title, "Gate", *embeddings_by_column)
    for name, fit_classifier in fitters.items():
        outcomes: dict[str, list[bool]] = defaultdict(list)
        for split in range(SPLIT_COUNT):
            classify = fit_classifier(split)
            is_held_out = (_get_split(encoded.folds) == split).tolist()
            for column, embeddings in embeddings_by_column.items():
                for index, tokens in enumerate(embeddings):
                    if column in external_texts or is_held_out[index]:
                        outcomes[column].append(classify(tokens))
        table.print_row(name, *map(_format_percentage, outcomes.values()))
    print_intervals(encoded, fitters[GAUSSIAN])


def benchmark_maps(encoded: EncodedCorpus) -> None:
    activation_pairs = encoded.activation_pairs

    def fit_transport(transport_type: str, training_mask: Tensor) -> Transport:
        validation_mask = encoded.folds == encoded.folds[training_mask].min()
        deviations = torch.cat(encoded.activations.deviations[encoded.site_name])
        return transport_fit.fit_transport(
            transport_type,
            activation_pairs[training_mask & ~validation_mask],
            activation_pairs[validation_mask],
            transport_fit.compute_token_covariance(deviations),
        )

    def fit_reference(training_mask: Tensor, has_residual: bool) -> cat_reference.ReferenceTransport:
        return cat_reference.train_transport(activation_pairs[training_mask], has_residual)

    fitters: dict[str, Callable[[Tensor], Any]] = {
        "reference MLP, default": partial(fit_reference, has_residual=False),
        "reference MLP, residual": partial(fit_reference, has_residual=True),
    }
    fitters |= {transport_type: partial(fit_transport, transport_type) for transport_type in TRANSPORT_TYPES}
    title = f"Maps: t5-base, {len(encoded.pairs)} pairs of {encoded.name}"
    table.print_header(
        title, "Map", "Residual distance", "Drift", "Seconds per site", "Speedup over the default reference"
    )
    reference_seconds = None
    for name, fit_map in fitters.items():
        mean_metrics = torch.zeros(3)
        for split in range(SPLIT_COUNT):
            held_out_mask = _get_split(encoded.folds) == split
            start_time = time.perf_counter()
            transport = fit_map(~held_out_mask)
            seconds = time.perf_counter() - start_time
            errors = activation_pairs[held_out_mask].compute_errors(transport)
            mean_metrics += torch.tensor([*errors, seconds]) / SPLIT_COUNT
        residual, drift, seconds = mean_metrics.tolist()
        reference_seconds = reference_seconds or seconds
        table.print_row(
            name, f"{residual:.3f}", f"{drift:.3f}", f"{seconds:.2f}", f"{reference_seconds / seconds:.1f}x"
        )


def benchmark_fit_node(clip: CLIP, pairs_path: Path) -> None:
    file_name = f"pairs{pairs_path.suffix}"
    shutil.copyfile(pairs_path, Path(folder_paths.get_input_directory(), file_name))
    table.print_header(f"Safeguard CAT Fit on t5-base and {pairs_path.name}", "Run", "Seconds")
    for run_name in ("first", "cached"):
        start_time = time.perf_counter()
        SafeguardCATFit.execute(clip, pairs=file_name)
        table.print_row(run_name, f"{time.perf_counter() - start_time:.1f}")
