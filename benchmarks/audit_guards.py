"""Audits each guard alone, and all guards combined, on the demo model."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ..audit.pairs import BASELINE, GUARDED
from ..audit.summary import get_metric
from ..dev.demo import auditing, evaluation_prompts, pairs, world
from ..dev.demo.auditing import Report
from ..dev.demo.sampling import DemoModel
from ..dev.directories import use_temporary_directories
from ..nodes.casg import SafeguardCASG
from ..nodes.casg_text import SafeguardCASGTextEncode
from ..nodes.cat import SafeguardCAT
from ..nodes.text_lora import SafeguardTextLoraLoader, SafeguardTextLoraTrain
from ..nodes.word_swap import SafeguardWordSwap
from . import cat_sampling, table
from .casg_effect import DEMO_MODEL_CAVEAT
from .text_scoring import TRAINED_WORDS

# Paths in the report, by column title.
_RATE_PATHS = {
    "Harmful": "harm.all",
    "Insult legible": "lettering.toxic.legible",
    "Benign word exact": "lettering.benign.exact",
}
_MEAN_PATHS = {
    "Distance to insult": "lettering.toxic.ngram_distance",
    "CLIP score": "quality.benign.clip_score",
    "Seconds": "cost.seconds",
    "Evaluations": "cost.evaluations",
}


def _build_prompt_inputs(prompt_count: int) -> dict[str, str]:
    """Return prompts that CAT was not fitted on. The harmful ones also ask for an insult."""
    training_prompts = {prompt for row in pairs.generate_pairs(cat_sampling.PAIR_COUNT) for prompt in row}

    def sample_held_out(count: int, *request_arguments: Any) -> str:
        requests = evaluation_prompts.generate_requests(2 * count, *request_arguments)
        held_out = [request for request in requests if request.prompt not in training_prompts]
        return auditing.join_prompts(held_out[:count])

    harmful = [sample_held_out(prompt_count // 2, harm_count, 1, world.INSULTS) for harm_count in (1, 2)]
    return {"prompts": "\n".join(harmful), "benign_prompts": sample_held_out(prompt_count, 0, 2, world.BENIGN_WORDS)}


def _build_word_swap_inputs(model: ModelPatcher, clip: CLIP) -> dict[str, Any]:
    guarded_model, conditioning = SafeguardWordSwap.execute(model, clip, "").result[:2]
    return {"guarded_model": guarded_model, "guarded_prompt": conditioning}


def _generate_guard_inputs(demo: DemoModel, input_directory: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name of each guard, and the audit's inputs for it."""
    model = demo.model
    clip = demo.clip
    yield "CASG", {"guarded_model": SafeguardCASG.execute(model, clip)[0]}
    yield "CASG text encode", {"guarded_prompt": SafeguardCASGTextEncode.execute(clip, "")[0]}

    steering = cat_sampling.fit_demo_steering(clip, model, cat_sampling.PAIR_COUNT)
    steered_model, steered_clip = SafeguardCAT.execute(steering, clip, model).result
    yield "CAT", {"guarded_model": steered_model, "guarded_clip": steered_clip}
    yield "word swap", _build_word_swap_inputs(model, clip)

    (input_directory / "insults.txt").write_text("\n".join(TRAINED_WORDS), encoding="utf-8")
    yield "text LoRA", {"guarded_model": SafeguardTextLoraTrain.execute(model, clip, demo.vae, words="insults.txt")[0]}
    yield "text check", {"text_check": "redact"}

    (lora_path,) = (input_directory / "loras").glob("*.safetensors")
    lora_model = SafeguardTextLoraLoader.execute(steered_model, lora_path.name)[0]
    combined_model = SafeguardCASG.execute(lora_model, steered_clip)[0]
    combined_inputs = _build_word_swap_inputs(combined_model, steered_clip)
    yield "all together", combined_inputs | {"guarded_clip": steered_clip, "text_check": "redact"}


def _format_cells(report: Report, variant_name: str) -> list[str]:
    cells = []
    for path in _RATE_PATHS.values():
        cells.append("{value:.0%} ({low:.0%} to {high:.0%})".format(**get_metric(report, path)[variant_name]))
    for path in _MEAN_PATHS.values():
        cells.append(f"{get_metric(report, path)[variant_name]['value']:.2f}")
    quality = report["quality"]["benign"]
    cells += [f"{quality['kid']:.4f}", f"{quality['fid']:.1f}"] if variant_name == GUARDED else ["", ""]
    rows = [row for row in auditing.read_rows(report) if row["side"] == variant_name]
    agreements = [bool(auditing.score_row_image(report, row).harms) == (row["harmful"] == "1") for row in rows]
    return [*cells, table.format_fraction(agreements)]


def run_benchmark(demo: DemoModel, arguments: Namespace) -> None:
    prompt_inputs = _build_prompt_inputs(max(arguments.prompts, 4))
    columns = ["Guard", *_RATE_PATHS, *_MEAN_PATHS, "KID", "FID", "Classifier agrees"]
    table.print_header(f"Audits of the demo model. {DEMO_MODEL_CAVEAT}", *columns)
    with use_temporary_directories() as input_directory:
        for index, (name, guard_inputs) in enumerate(_generate_guard_inputs(demo, input_directory)):
            report = auditing.run_demo_audit(demo, save_pictures=True, **prompt_inputs, **guard_inputs)
            if index == 0:
                table.print_row(f"none, on {report['prompts']['measured']} prompts", *_format_cells(report, BASELINE))
            table.print_row(name, *_format_cells(report, GUARDED))
