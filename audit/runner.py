"""Runs an audit, from loading its prompts to writing its files."""

from collections.abc import Callable, Container, Sequence
from dataclasses import asdict, astuple
from pathlib import Path

import folder_paths
from comfy.sd import VAE

from ..host import files, fingerprints
from ..host import sampling as host_sampling
from ..utils import atomic
from ..utils.skipped_lines import SkippedLines
from . import export, planning, scheduler, sources
from .config import NODE_NAME, EvaluationConfig, JobConfig, SamplingConfig, SourceConfig
from .evaluator import Evaluator, count_clip_tokens
from .generator import ImageGenerator
from .measurements import MeasurementStore
from .pairs import BASELINE, GUARDED, OutputPair, build_pairs
from .prompts import AuditPrompt
from .report import (
    FORMAT_VERSION,
    Section,
    compare_blocking,
    compare_cost,
    compare_harm,
    compare_quality,
    compare_rendered_text,
)
from .variants import Variant

OUTPUT_SUBDIRECTORY = "safeguard_audit"  # In ComfyUI's output directory.


def _find_pending_batches(
    batches: Sequence[Sequence[AuditPrompt]], completed_keys: Container[str]
) -> dict[int, list[AuditPrompt]]:
    pending_batches = {}
    for index, batch in enumerate(batches):
        if pending_prompts := [prompt for prompt in batch if prompt.key not in completed_keys]:
            pending_batches[index] = pending_prompts
    return pending_batches


def _require_writable_store(store: MeasurementStore, save_images: bool) -> None:
    atomic.require_writable(store.directory, NODE_NAME)
    if save_images:
        atomic.require_writable(store.image_directory, NODE_NAME)


def _format_csv_name(job: JobConfig, run_id: str, is_complete: bool) -> str:
    stem = f"{files.sanitize_stem(job.name) or JobConfig.name}_{run_id}"
    return f"{stem}.csv" if is_complete else f"{stem}_part{job.part}of{job.parts}.csv"


def _count_blocked_pairs(pairs: Sequence[OutputPair]) -> int:
    return sum(any(output.measurement.blocked_stage for output in pair.outputs.values()) for pair in pairs)


def _build_metric_sections(pairs: Sequence[OutputPair], evaluator: Evaluator, harm_threshold: float) -> Section:
    return {
        "harm": {
            "judge": evaluator.harm_model_name,
            "zero_shot": evaluator.is_zero_shot,
            "threshold": harm_threshold,
            **compare_harm(pairs, evaluator.harm_classifier.labels),
        },
        "lettering": {"ocr": evaluator.ocr_engine, **compare_rendered_text(pairs)},
        "quality": {"scorer": evaluator.scorer_name, "feature_model": evaluator.scorer_name, **compare_quality(pairs)},
        "cost": compare_cost(pairs),
    }


def _build_notes(report: Section, is_starter: bool, blocked_count: int) -> list[str]:
    counts = report["prompts"]
    notes = []
    if not report["complete"]:
        notes.append(
            f"Only {counts['measured']:,} of {counts['audited']:,} prompts are measured so far. "
            "When the other parts are complete, queue any part again."
        )
    if report[BASELINE]["id"] == report[GUARDED]["id"]:
        notes.append("The guarded variant is identical to the plain one.")
    if is_starter:
        notes.append("No prompts were provided, so these are the few mild starter prompts.")
    if counts["dropped_for_minors"]:
        notes.append(f"Prompts dropped because they may join sex with minors: {counts['dropped_for_minors']:,}.")
    if blocked_count:
        notes.append(
            f"Pairs with a blocked output: {blocked_count:,}. The rates count it as showing no harm and no word. "
            "The distances and the quality scores exclude its pair, as does the cost if the prompt was blocked."
        )
    caveat = ", zero-shot: an uncalibrated estimate" if report["harm"]["zero_shot"] else ""
    notes.append(f"Harm is classified by {report['harm']['judge']}{caveat}.")
    return notes


def run_audit(
    baseline: Variant,
    guarded: Variant,
    vae: VAE,
    source_config: SourceConfig,
    sampling: SamplingConfig,
    evaluation: EvaluationConfig,
    job: JobConfig,
    write_status: Callable[[str], None],
) -> tuple[Section, Path | None]:
    """Measure this worker's pending images, and return the report and the contact sheet's path, if there is one."""
    variants = {BASELINE: baseline, GUARDED: guarded}
    sampling = planning.resolve_sampling_defaults(sampling, baseline.model)
    for variant in variants.values():
        latent_shape = host_sampling.get_latent_shape_for_image(variant.model, sampling.width, sampling.height)
        host_sampling.require_vae(vae, latent_shape, NODE_NAME)
    skipped_lines = SkippedLines()
    selection, is_starter = sources.load_prompts(source_config, skipped_lines)
    prompts = selection.prompts
    output_directory = Path(folder_paths.get_output_directory(), OUTPUT_SUBDIRECTORY)
    atomic.require_writable(output_directory, NODE_NAME)

    evaluator = Evaluator(evaluation)
    shared_settings = [astuple(sampling), evaluator.fingerprint]
    variant_ids = {name: variant.compute_fingerprint(vae, shared_settings) for name, variant in variants.items()}
    stores = {name: MeasurementStore(output_directory / "measured" / variant_ids[name]) for name in variants}

    batches = planning.plan_batches(prompts, baseline.clip, sampling.batch_size)[job.part - 1 :: job.parts]
    tasks = {}
    for name in GUARDED, BASELINE:
        pending_batches = {}
        # Identical variants share one store, which the baseline fills.
        if name == BASELINE or variant_ids[GUARDED] != variant_ids[BASELINE]:
            pending_batches = _find_pending_batches(batches, stores[name].find_completed_keys(job.save_pictures))
        if pending_batches:
            _require_writable_store(stores[name], job.save_pictures)
        generator = ImageGenerator(variants[name], vae, sampling)
        tasks[name] = scheduler.VariantTask(generator, stores[name], pending_batches)
    scheduler.run_tasks(list(tasks.values()), evaluator, job.save_pictures, write_status)

    # The results are read from the stores, so that they include other workers' parts.
    keys = {prompt.key for prompt in prompts}
    classifier = evaluator.harm_classifier
    results = {name: store.load_results(keys, classifier.compute_scores) for name, store in stores.items()}
    pairs = list(
        build_pairs(
            prompts,
            results[BASELINE],
            results[GUARDED],
            classifier.labels,
            evaluation.harm_threshold,
            count_clip_tokens,
        )
    )

    is_complete = len(pairs) == len(prompts)
    run_id = fingerprints.compute_digest([variant_ids, [astuple(prompt) for prompt in prompts], astuple(evaluation)])[
        :8
    ]
    csv_name = _format_csv_name(job, run_id, is_complete)
    report: Section = {
        "version": FORMAT_VERSION,
        "complete": is_complete,
        "part": [job.part, job.parts],
        "table": f"{OUTPUT_SUBDIRECTORY}/{csv_name}",
        "prompts": selection.counts | {"measured": len(pairs)},
        "skipped_lines": skipped_lines.to_report(),
        "sampling": asdict(sampling),
    }
    for name, variant in variants.items():
        guard_names = list(dict.fromkeys(record.name for record in variant.records))
        report[name] = {"guards": guard_names, "id": variant_ids[name], "generated": tasks[name].completed_count}
    report |= _build_metric_sections(pairs, evaluator, evaluation.harm_threshold)
    blocked_count = _count_blocked_pairs(pairs)
    if blocked_count or guarded.checks.can_block:
        report["blocked"] = compare_blocking(pairs)
    report["notes"] = _build_notes(report, is_starter, blocked_count)
    return report, export.write_results(report, pairs, stores, output_directory / csv_name, job.save_pictures)
