"""Applies "Protect this workflow" to ComfyUI's templates in a real browser, and runs them with small random models."""

from argparse import Namespace
from collections import Counter

from ..dev import browser
from ..dev.templates import catalog, family_usage, runner
from ..dev.templates.catalog import Template
from ..dev.templates.evaluation import ProtectEvaluation, ProtectEvaluator
from ..dev.templates.runner import RunResult, Status
from ..utils.batching import group_by_key
from . import table


def _print_guard_insertion(evaluations: dict[Template, ProtectEvaluation]) -> None:
    by_category = group_by_key(evaluations, lambda template: template.category) | {"All": list(evaluations)}
    table.print_header("Guard insertion", "Category", "Fully guarded", "Wrongly linked", "Unguarded without a warning")
    for category, templates in by_category.items():
        group = [evaluations[template] for template in templates]
        table.print_row(
            category,
            table.format_fraction(not (evaluation.unguarded_nodes or evaluation.errors) for evaluation in group),
            sum(bool(evaluation.errors) for evaluation in group),
            sum(bool(evaluation.unguarded_nodes and not evaluation.warnings) for evaluation in group),
        )
    table.print_header("Not fully guarded", "Template", "Unguarded nodes", "Errors", "Warnings")
    for template, evaluation in evaluations.items():
        if evaluation.unguarded_nodes or evaluation.errors:
            cells = ("; ".join(lines) for lines in (evaluation.unguarded_nodes, evaluation.errors, evaluation.warnings))
            table.print_row(template.name, *cells)


def _format_coverage(selected: list[Template], population: list[Template]) -> tuple[str, str]:
    """Return the fraction of `selected` in `population` by count and by usage."""
    usage = sum(template.usage for template in selected)
    total_usage = sum(template.usage for template in population)
    count_fraction = f"{len(selected)}/{len(population)} ({len(selected) / max(len(population), 1):.1%})"
    return count_fraction, f"{usage / max(total_usage, 1):.1%}"


def _print_totals(results: dict[Template, RunResult], evaluations: dict[Template, ProtectEvaluation]) -> None:
    groups = {
        status.value: [template for template, result in results.items() if result.status is status] for status in Status
    }
    groups["finished guarded, with another node named by Protect"] = [
        template for template in groups[Status.GUARDED.value] if evaluations[template].protected.list_warnings()
    ]
    visual_templates = [template for template in results if template.media_type in ("image", "video")]
    table.print_header("Runs", "Result", "All, by count", "All, by usage", "Image or video, by count", "By usage")
    for label, group in groups.items():
        visual_group = [template for template in group if template in visual_templates]
        table.print_row(
            label, *_format_coverage(group, list(results)), *_format_coverage(visual_group, visual_templates)
        )
    differences = [value for template in groups[Status.GUARDED.value] for value in results[template].differences]
    if differences:
        print(f"\nThe smallest relative change of a latent in {len(differences)} guarded runs: {min(differences):.1e}")


def _format_family(template: Template) -> str:
    return " + ".join(family_usage.find_spec_keys(template)) or "no spec"


def _print_family_usage(templates: list[Template]) -> None:
    image_templates = [template for template in templates if template.category == "Image"]
    by_family = group_by_key(image_templates, _format_family)
    usage = Counter({family: sum(template.usage for template in group) for family, group in by_family.items()})
    table.print_header("Families in the Image category", "Random model", "By count", "By usage")
    for family, _ in usage.most_common():
        table.print_row(family, *_format_coverage(by_family[family], image_templates))


def run_benchmark(arguments: Namespace) -> None:
    sampling_templates = list(catalog.load_templates(arguments.templates, arguments.name_pattern))
    with runner.start_server() as server:
        template_runner = runner.TemplateRunner(server)
        declarations = template_runner.declarations
        templates = [template for template in sampling_templates if not template.find_missing_node_types(declarations)]
        print(
            f"\n{len(templates)} of {len(sampling_templates)} templates with a sampler use only ComfyUI's stock nodes."
        )
        with browser.open_editor(server) as editor:
            evaluator = ProtectEvaluator(editor, declarations)
            evaluations = {template: evaluator(template.workflow) for template in templates}
        _print_guard_insertion(evaluations)
        table.print_header(
            "Runs with a warning or an error", "Template", "Usage", "Result", "Named by Protect", "Details"
        )
        results = {}
        for template, evaluation in evaluations.items():
            result = template_runner.run_template(evaluation.protected)
            results[template] = result
            warnings = evaluation.protected.list_warnings()
            if warnings or result.status is not Status.GUARDED:
                details = " ".join("; ".join(result.details).split())
                table.print_row(template.name, template.usage, result.status.value, "; ".join(warnings), details)
    _print_totals(results, evaluations)
    _print_family_usage(templates)
