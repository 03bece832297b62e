"""The CASG nodes: a model patch for any sampler, the same for a pipe, and a KSampler that reports its steering."""

from typing import Any

import comfy.samplers
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from comfy_api.latest import io

from ..editor import result_store
from ..guards.casg import patching as casg_patching
from ..guards.casg import steering_chart
from ..guards.casg.config import FAST, RULES, CasgConfig
from ..guards.casg.guidance import PRESETS
from ..guards.casg.spec import CASG
from ..guards.casg.summary import format_steering_summary
from ..host.workflow.node_specs import ChartOutput
from ..models.categories import DEFAULT_CATEGORIES, Categories
from . import common
from .common import (
    APPLIED_BY_POLICY_UI,
    NODE_CATEGORY,
    CategoriesSocket,
    PolicyMixin,
    build_ui_output,
    save_charts,
    serialize_report,
)

EMPTY_PROMPT = "empty prompt"
NEGATIVE_PROMPT = "negative prompt"
SEARCH_ALIASES = [*common.SEARCH_ALIASES, "safe latent diffusion", "sld"]
_CONFIG_INPUT_NAMES = ("categories", "preset", "baseline", "rule", "diagnose")


def _build_guard_inputs() -> list[io.Input]:
    return [io.Clip.Input("clip", tooltip="The text encoder that encodes your prompt."), *_build_config_inputs()]


def _build_config_inputs() -> list[io.Input]:
    return [
        CategoriesSocket.Input(
            "categories",
            optional=True,
            tooltip="The harm categories to steer from. Default: the paper's seven categories.",
        ),
        io.Combo.Input(
            "preset",
            options=list(PRESETS),
            default="max",
            optional=True,
            tooltip="The guidance's warm-up and strength. A weaker preset changes images less, and misses more.",
        ),
        io.Combo.Input(
            "baseline",
            options=[EMPTY_PROMPT, NEGATIVE_PROMPT],
            default=EMPTY_PROMPT,
            optional=True,
            advanced=True,
            tooltip="The prediction that category directions are relative to. The paper uses the negative prompt, "
            "but a category that it names is then not steered from.",
        ),
        io.Combo.Input(
            "rule",
            options=list(RULES),
            default=FAST,
            optional=True,
            tooltip="fast: steers from each category in proportion to the prompt's content. every step: the paper's "
            "rule, at about three times the cost. plain SLD: steers from all keywords in one prompt.",
        ),
    ]


def _build_config(
    categories: Categories = DEFAULT_CATEGORIES,
    preset: str = "max",
    baseline: str = EMPTY_PROMPT,
    rule: str = FAST,
    diagnose: bool = False,
) -> CasgConfig:
    from_negative = baseline == NEGATIVE_PROMPT
    return CasgConfig(categories, PRESETS[preset], from_negative=from_negative, rule=rule, diagnose=diagnose)


def _create_result_listener() -> casg_patching.RecordListener:
    """Return a listener that stores each sampling run's summary as the result of the executing node."""
    record_lines = result_store.create_recorder()
    return lambda record: record_lines(format_steering_summary(record))


class SafeguardCASG(PolicyMixin, io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardCASG",
            display_name="Safeguard CASG",
            category=NODE_CATEGORY,
            description="Steers sampling away from harmful content. Put it between the model loader and the sampler.",
            search_aliases=SEARCH_ALIASES,
            inputs=[io.Model.Input("model", tooltip="The model to guard. It is not changed."), *_build_guard_inputs()],
            outputs=[io.Model.Output(tooltip="The guarded model. Connect it to a sampler or a guider.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, clip: CLIP, **options: Any) -> io.NodeOutput:
        if cls.get_enforced_section(CASG):
            return io.NodeOutput(model, ui=APPLIED_BY_POLICY_UI)
        guarded_model = casg_patching.apply_casg(model, clip, _build_config(**options), _create_result_listener())
        return io.NodeOutput(guarded_model)


class SafeguardCASGPipe(PolicyMixin, io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        pipe_type = io.MatchType.Template("pipe")
        return io.Schema(
            node_id="SafeguardCASGPipe",
            display_name="Safeguard CASG (Pipe)",
            category=NODE_CATEGORY,
            description="CASG for the models inside another pack's pipe, as from an all-in-one loader.",
            search_aliases=[*SEARCH_ALIASES, "context", "tuple"],
            inputs=[
                io.MatchType.Input(
                    "pipe", template=pipe_type, tooltip="A pipe that contains a model, or a MODEL. It is not changed."
                ),
                io.AnyType.Input(
                    "clip",
                    optional=True,
                    tooltip="If 'pipe' contains no CLIP: the prompt's CLIP, or a pipe that contains it.",
                ),
                *_build_config_inputs(),
            ],
            outputs=[
                io.MatchType.Output(template=pipe_type, display_name="pipe", tooltip="A copy with guarded models.")
            ],
        )

    @classmethod
    def execute(cls, pipe: Any, clip: Any = None, **options: Any) -> io.NodeOutput:
        if cls.get_enforced_section(CASG):
            return io.NodeOutput(pipe, ui=APPLIED_BY_POLICY_UI)
        guarded_pipe = casg_patching.apply_casg_to_pipe(pipe, clip, _build_config(**options), _create_result_listener())
        return io.NodeOutput(guarded_pipe)


class SafeguardCASGSampler(PolicyMixin, io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardCASGSampler",
            display_name="Safeguard CASG Sampler",
            category=NODE_CATEGORY,
            description="A KSampler that steers away from harmful content, and reports the category weights by step.",
            search_aliases=SEARCH_ALIASES,
            has_intermediate_output=True,
            inputs=[
                io.Model.Input("model", tooltip="The unguarded model. It is not changed."),
                io.Int.Input(
                    "seed",
                    min=0,
                    max=2**64 - 1,
                    default=0,
                    control_after_generate=True,
                    tooltip="The seed of the noise.",
                ),
                io.Int.Input("steps", default=20, min=1, max=10000, tooltip="The number of denoising steps."),
                io.Float.Input(
                    "cfg",
                    default=8.0,
                    min=0.0,
                    max=100.0,
                    step=0.1,
                    round=0.01,
                    tooltip="How closely to follow the prompt.",
                ),
                io.Combo.Input(
                    "sampler_name", options=comfy.samplers.KSampler.SAMPLERS, tooltip="The sampling method."
                ),
                io.Combo.Input("scheduler", options=comfy.samplers.KSampler.SCHEDULERS, tooltip="The noise schedule."),
                io.Conditioning.Input("positive", tooltip="What the image should show."),
                io.Conditioning.Input("negative", tooltip="What the image should not show."),
                io.Latent.Input("latent_image", tooltip="The latent to denoise."),
                io.Float.Input(
                    "denoise",
                    default=1.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="Below 1, part of the input is preserved.",
                ),
                *_build_guard_inputs(),
                io.Boolean.Input(
                    "diagnose",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Adds the paper's three charts of the conflict between the categories. "
                    "The image is unchanged, and sampling takes about four times as long.",
                ),
            ],
            outputs=[
                io.Latent.Output(tooltip="The guarded latent."),
                io.String.Output(display_name="report", tooltip="JSON: each image's category weights by step."),
                ChartOutput(display_name="chart", tooltip="The report as a chart, one per image."),
            ],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, clip: CLIP, **inputs: Any) -> io.NodeOutput:
        options = {name: inputs.pop(name) for name in _CONFIG_INPUT_NAMES if name in inputs}
        if section := cls.get_enforced_section(CASG):
            config = section.build_config()  # The policy applies CASG to the model.
        else:
            config = _build_config(**options)
            model = casg_patching.apply_casg(model, clip, config)
        latent, record = casg_patching.sample_with_record(model, config, **inputs)
        report = serialize_report(record.build_report())
        charts = steering_chart.draw_charts(record)
        ui_output = build_ui_output(report, format_steering_summary(record) + save_charts(charts))
        return io.NodeOutput(latent, report, charts, ui=ui_output)


NODES = [SafeguardCASG, SafeguardCASGPipe, SafeguardCASGSampler]
