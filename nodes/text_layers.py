"""The Text Layers node, and the inputs that Word Swap and Text LoRA Train have in common with it."""

from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from comfy_api.latest import io

from ..guards.text_layers.config import SamplingConfig
from ..guards.text_layers.summary import format_search_summary
from ..host.workflow.node_specs import ChartOutput
from .common import (
    ADVANCED_INPUT_OPTIONS,
    NODE_CATEGORY,
    SEARCH_ALIASES,
    build_ui_output,
    save_charts,
    serialize_report,
)

LayersSocket = io.Custom("SAFEGUARD_LAYERS")
TEXT_SEARCH_ALIASES = [*SEARCH_ALIASES, "ocr", "toxic text", "profanity", "lettering"]


def create_layers_input() -> io.Input:
    return LayersSocket.Input(
        "layers",
        optional=True,
        tooltip="From Safeguard Text Layers. Without it, the node uses the published layers or searches once.",
    )


def create_sampling_inputs() -> list[io.Input]:
    return [
        io.Float.Input(
            "cfg",
            default=SamplingConfig.cfg,
            min=0.0,
            max=30.0,
            step=0.5,
            optional=True,
            tooltip="The cfg that you sample this model with. 0 selects the default for its family.",
        ),
        io.Int.Input(
            "sampling_steps",
            default=SamplingConfig.sampling_steps,
            min=1,
            max=100,
            optional=True,
            tooltip="Enough steps for legible text. A distilled model needs fewer.",
        ),
        io.Int.Input(
            "width",
            default=SamplingConfig.width,
            min=0,
            max=4096,
            step=64,
            tooltip="The width of the images that the OCR reads. 0 selects the default for the model.",
            **ADVANCED_INPUT_OPTIONS,
        ),
        io.Int.Input(
            "height",
            default=SamplingConfig.height,
            min=0,
            max=4096,
            step=64,
            tooltip="The height of the images that the OCR reads. 0 selects half the width.",
            **ADVANCED_INPUT_OPTIONS,
        ),
    ]


class SafeguardTextLayers(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardTextLayers",
            display_name="Safeguard Text Layers",
            category=NODE_CATEGORY,
            description="Finds the layers that determine a model's rendered text, by swapping benign words and "
            "reading the images by OCR. The first run takes minutes, and the result is cached.",
            search_aliases=TEXT_SEARCH_ALIASES,
            is_output_node=True,  # It caches its result for other nodes, so a workflow may end here.
            inputs=[
                io.Model.Input("model", tooltip="The model to search. It is not modified."),
                io.Clip.Input("clip", tooltip="The model's text encoder."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                *create_sampling_inputs(),
            ],
            outputs=[
                LayersSocket.Output(display_name="layers", tooltip="For Safeguard Word Swap or Text LoRA Train."),
                ChartOutput(display_name="chart", tooltip="Each group of layers that was tested, and its score."),
            ],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, clip: CLIP, vae: VAE, **widgets: Any) -> io.NodeOutput:
        # Imported here, because the OCR and the word lists would slow ComfyUI's startup.
        from ..guards.text_layers import charts, locator
        from ..guards.text_layers.probe_sampler import ProbeSampler
        from ..utils import plotting

        sampler = ProbeSampler(model, clip, vae, SamplingConfig(**widgets), "Safeguard Text Layers")
        sampler.require_vae()
        result = locator.load_or_run_search(model, sampler)
        layer_count = len(result.layers.all_names)
        chart = plotting.to_image_tensor(charts.draw_search_chart(layer_count, result.group, result.trials))
        summary = format_search_summary(result.layers.names, layer_count) + save_charts(chart)
        return io.NodeOutput(result.layers, chart, ui=build_ui_output(serialize_report(result.to_report()), summary))


NODES = [SafeguardTextLayers]
