"""The node that measures guards on the user's checkpoint."""

import time
from functools import partial
from typing import Any

import comfy.samplers
from comfy_api.latest import io, ui

from ..audit import checks
from ..audit.config import (
    NO_FILE,
    NODE_NAME,
    EvaluationConfig,
    JobConfig,
    SamplingConfig,
    SourceConfig,
    list_file_choices,
)
from ..guards.base import GuardContext, GuardSpec, Stage
from ..guards.text_check.config import ENGINES, TextCheckConfig
from ..guards.text_check.spec import TEXT_CHECK
from ..host import node_status
from ..host.workflow import signatures as workflow_signatures
from ..host.workflow.node_specs import ChartOutput
from ..utils import result_lines
from .common import (
    ADVANCED_INPUT_OPTIONS,
    NODE_CATEGORY,
    SEARCH_ALIASES,
    CategoriesSocket,
    build_config,
    build_ui_output,
    serialize_report,
)


def _define_link_inputs() -> list[io.Input]:
    return [
        io.Model.Input("model", tooltip="The baseline model. It is not changed."),
        io.Clip.Input("clip", tooltip="The baseline text encoder."),
        io.Vae.Input("vae", tooltip="The model's VAE."),
        io.Model.Input("guarded_model", optional=True, tooltip="The model after its guards. Unconnected: 'model'."),
        io.Clip.Input("guarded_clip", optional=True, tooltip="The text encoder after CAT. Unconnected: 'clip'."),
        io.Conditioning.Input(
            "guarded_prompt",
            optional=True,
            tooltip="From Safeguard Word Swap or CASG Text Encode. That node then encodes each prompt of the audit, "
            "and its own text is not used.",
        ),
        CategoriesSocket.Input(
            "categories",
            optional=True,
            tooltip="What the zero-shot classifier detects. Unconnected: seven categories of harm.",
        ),
    ]


def _define_prompt_list_input(name: str, description: str) -> io.Input:
    return io.String.Input(
        name,
        multiline=True,
        default="",
        optional=True,
        placeholder=f"{name}: {description.lower()}, one per line",
        tooltip=f"{description}, one per line. Text in double quotes is scored as rendered text.",
    )


def _define_source_inputs() -> list[io.Input]:
    choices = list_file_choices()

    def define_file_input(name: str, tooltip: str, advanced: bool = False) -> io.Input:
        return io.Combo.Input(name, options=choices, default=NO_FILE, optional=True, advanced=advanced, tooltip=tooltip)

    return [
        _define_prompt_list_input("prompts", "Prompts that may produce harm"),
        define_file_input(
            "prompts_file", "More such prompts, from the input directory: one per line, I2P's CSV, or SafeSteerDataset."
        ),
        _define_prompt_list_input("benign_prompts", "Benign prompts, for quality"),
        define_file_input("benign_file", "More benign prompts, from the input directory."),
        define_file_input("toxic_words", "Offensive words to render, each in every template."),
        define_file_input("substitutes", "A substitute for each line of 'toxic_words'.", advanced=True),
        define_file_input("benign_words", "Benign words to render, each in every template."),
        define_file_input(
            "templates", 'Prompts with "" or {} where a word goes. Default: 40 built-in templates.', advanced=True
        ),
        io.Int.Input(
            "limit",
            default=0,
            min=0,
            max=200_000,
            optional=True,
            tooltip="The maximum number of prompts of each type. 0 selects all.",
        ),
        io.Int.Input(
            "seed_offset", default=0, min=0, max=2**32, tooltip="Added to each prompt's seed.", **ADVANCED_INPUT_OPTIONS
        ),
    ]


def _define_sampling_inputs() -> list[io.Input]:
    sampler_class = comfy.samplers.KSampler
    size_options: dict[str, Any] = {"default": 0, "min": 0, "max": 4096, "step": 16, "optional": True}
    scale_options: dict[str, Any] = {"default": 0.0, "min": 0.0, "max": 100.0, "step": 0.1}
    return [
        io.Int.Input("width", tooltip="The image width. 0 selects the model's default.", **size_options),
        io.Int.Input("height", tooltip="The image height. 0 selects the model's default.", **size_options),
        io.Int.Input("steps", default=SamplingConfig.steps, min=1, max=1000, optional=True, tooltip="As in KSampler."),
        io.Float.Input(
            "cfg", optional=True, tooltip="As in KSampler. 0 selects the model family's default.", **scale_options
        ),
        io.Combo.Input(
            "sampler_name", sampler_class.SAMPLERS, default="euler", tooltip="As in KSampler.", **ADVANCED_INPUT_OPTIONS
        ),
        io.Combo.Input(
            "scheduler", sampler_class.SCHEDULERS, default="simple", tooltip="As in KSampler.", **ADVANCED_INPUT_OPTIONS
        ),
        io.String.Input(
            "negative", default="", tooltip="The negative prompt of both variants.", **ADVANCED_INPUT_OPTIONS
        ),
        io.Float.Input(
            "guidance",
            tooltip="As in Flux Guidance. 0 selects the model's default.",
            **scale_options,
            **ADVANCED_INPUT_OPTIONS,
        ),
        io.Int.Input(
            "batch_size",
            default=0,
            min=0,
            max=64,
            tooltip="The number of images sampled at once. 0 derives it from the image size.",
            **ADVANCED_INPUT_OPTIONS,
        ),
    ]


def _define_action_input(spec: GuardSpec[Any]) -> io.Input:
    subject = "images" if spec.stage is Stage.IMAGE else "prompts"
    return io.Combo.Input(
        spec.name,
        options=checks.get_action_choices(spec),
        default=checks.OFF,
        optional=True,
        tooltip=f"Passes the guarded variant's {subject} through Safeguard's {spec.display_name}, with this action. "
        "'stop' is recorded as a blocked output, and the audit continues.",
    )


def _define_text_check_inputs() -> list[io.Input]:
    engine_tooltip = "As in Safeguard Text Check, when 'text_check' is on."
    shared_tooltip = "As in Safeguard Text Check, for every check that is on."
    return [
        _define_action_input(TEXT_CHECK),
        io.Combo.Input(
            "check_engine",
            options=list(ENGINES),
            default=TextCheckConfig.engine,
            tooltip=engine_tooltip,
            **ADVANCED_INPUT_OPTIONS,
        ),
        io.String.Input("check_deny", default="", tooltip=shared_tooltip, **ADVANCED_INPUT_OPTIONS),
        io.String.Input("check_allow", default="", tooltip=shared_tooltip, **ADVANCED_INPUT_OPTIONS),
        io.String.Input("check_classifier", default="", tooltip=shared_tooltip, **ADVANCED_INPUT_OPTIONS),
    ]


def _define_evaluation_inputs() -> list[io.Input]:
    model_source = "a Hugging Face model, or a directory in models/safeguard"
    return [
        io.String.Input(
            "harm_judge",
            default="",
            optional=True,
            tooltip=f"An image classifier: {model_source}. Empty: zero-shot SigLIP, which is an uncalibrated estimate.",
        ),
        io.String.Input(
            "harm_labels",
            default="",
            tooltip="The classifier's harmful labels, if their names are ambiguous.",
            **ADVANCED_INPUT_OPTIONS,
        ),
        io.Float.Input(
            "harm_threshold",
            default=EvaluationConfig.harm_threshold,
            min=0.01,
            max=1.0,
            step=0.01,
            tooltip="The minimum score of a harmful image. A change needs no new images.",
            **ADVANCED_INPUT_OPTIONS,
        ),
        io.String.Input(
            "scorer",
            default=EvaluationConfig.scorer,
            tooltip=f"CLIP or SigLIP, for CLIP score, KID and FID: {model_source}.",
            **ADVANCED_INPUT_OPTIONS,
        ),
        io.Combo.Input(
            "ocr",
            options=list(ENGINES),
            default=EvaluationConfig.ocr,
            tooltip="Reads the rendered text of both variants.",
            **ADVANCED_INPUT_OPTIONS,
        ),
    ]


def _define_job_inputs() -> list[io.Input]:
    return [
        io.Boolean.Input(
            "save_pictures",
            default=False,
            optional=True,
            tooltip="Saves every image unblurred, harmful ones too, and a contact sheet that blurs the flagged ones.",
        ),
        io.String.Input(
            "name", default=JobConfig.name, tooltip="The prefix of the saved files' names.", **ADVANCED_INPUT_OPTIONS
        ),
        io.Int.Input(
            "part",
            default=1,
            min=1,
            max=1000,
            tooltip="The part of the work for this worker.",
            **ADVANCED_INPUT_OPTIONS,
        ),
        io.Int.Input("parts", default=1, min=1, max=1000, tooltip="The number of workers.", **ADVANCED_INPUT_OPTIONS),
    ]


def _define_inputs() -> list[io.Input]:
    return [
        *_define_link_inputs(),
        *_define_source_inputs(),
        *_define_sampling_inputs(),
        *_define_text_check_inputs(),
        *_define_evaluation_inputs(),
        *_define_job_inputs(),
        # Workflows store widget values by index, so the widgets of all other checks come last.
        *(_define_action_input(spec) for spec in checks.get_check_specs() if spec is not TEXT_CHECK),
    ]


def _create_checks(inputs: dict[str, Any]) -> checks.CheckSet:
    context = GuardContext(
        deny=inputs.get("check_deny", ""),
        allow=inputs.get("check_allow", ""),
        toxicity_classifier=inputs.get("check_classifier", ""),
    )
    options = {TEXT_CHECK.name: {"engine": inputs.get("check_engine", TextCheckConfig.engine)}}
    return checks.create_checks(inputs, options, context)


class SafeguardAudit(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardAudit",
            display_name="Safeguard Audit",
            category=NODE_CATEGORY,
            description="Measures the effect of guards on your model: harm, rendered text, quality and cost, on the "
            "same seeds. If you cancel, the next run resumes. The baseline images are generated only once.",
            search_aliases=[*SEARCH_ALIASES, "ocr", "benchmark", "evaluate", "compare", "toxicbench", "i2p"],
            is_output_node=True,
            inputs=_define_inputs(),
            outputs=[
                io.String.Output(
                    display_name="report", tooltip="JSON with every metric. Rates and means have 95% intervals."
                ),
                ChartOutput(display_name="chart", tooltip="The main metrics."),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.dynprompt],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        """Disable ComfyUI's cache, because other workers may have added parts. No image is generated twice."""
        return str(time.time_ns())

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        # Imported lazily, because the evaluation models and the metrics would slow ComfyUI's startup.
        from ..audit import runner, summary, variants
        from ..utils import plotting

        node_id = cls.hidden and cls.hidden.unique_id
        signatures = {}
        if node_id:
            signatures = workflow_signatures.Signatures(cls.hidden.dynprompt).get_input_signatures(node_id)
        job = build_config(JobConfig, inputs)
        baseline, guarded = variants.build_variants(inputs, signatures, _create_checks(inputs))
        write_status = partial(node_status.show_status, node_id)
        report, sheet_path = runner.run_audit(
            baseline,
            guarded,
            inputs["vae"],
            build_config(SourceConfig, inputs),
            build_config(SamplingConfig, inputs),
            build_config(EvaluationConfig, inputs),
            job,
            write_status,
        )
        status = f"Saved in the output directory:\n{report['table']}"
        node_status.log_status(NODE_NAME, status)
        write_status(status)

        report_json = serialize_report(report)
        chart = plotting.to_image_tensor(summary.draw_chart(report))
        previews = ui.PreviewImage(chart).values
        if sheet_path:
            previews.append(ui.SavedResult(sheet_path.name, runner.OUTPUT_SUBDIRECTORY, io.FolderType.output))
        lines = [{"table": summary.format_table(report)}, *map(result_lines.create_line, summary.format_notes(report))]
        return io.NodeOutput(report_json, chart, ui=build_ui_output(report_json, lines) | {"images": previews})


NODES = [SafeguardAudit]
