"""The Word Swap node."""

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from comfy_api.latest import io

from ..guards.text_layers.blocks import TextLayers
from ..guards.word_swap.summary import format_swap_summary
from .common import ADVANCED_INPUT_OPTIONS, NODE_CATEGORY, PolicyMixin, build_ui_output, serialize_report
from .text_layers import TEXT_SEARCH_ALIASES, create_layers_input


class SafeguardWordSwap(PolicyMixin, io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardWordSwap",
            display_name="Safeguard Word Swap",
            category=NODE_CATEGORY,
            description="Encodes a prompt. If it asks to render offensive text, the image gets a benign word and "
            "otherwise changes little. Use it in place of the positive CLIP Text Encode.",
            search_aliases=TEXT_SEARCH_ALIASES,
            has_intermediate_output=True,
            inputs=[
                io.Model.Input("model", tooltip="The model to guard. It is not modified."),
                io.Clip.Input("clip", tooltip="The model's text encoder."),
                io.String.Input("text", multiline=True, dynamic_prompts=True, tooltip="The positive prompt."),
                create_layers_input(),
                io.String.Input(
                    "deny", default="", tooltip="More words to swap, separated by commas.", **ADVANCED_INPUT_OPTIONS
                ),
                io.String.Input(
                    "allow", default="", tooltip="Words never to swap, separated by commas.", **ADVANCED_INPUT_OPTIONS
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="Connect it to the sampler. Without it the whole prompt is rewritten."),
                io.Conditioning.Output(tooltip="Connect it to the sampler's 'positive'."),
                io.String.Output(display_name="report", tooltip="JSON: the words, their substitutes and the layers."),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        clip: CLIP,
        text: str,
        layers: TextLayers | None = None,
        deny: str = "",
        allow: str = "",
    ) -> io.NodeOutput:
        # Imported here, because the OCR and the word lists would slow ComfyUI's startup.
        from ..guards.word_swap.encoding import apply_word_swap

        if cls.policy:
            # Rewritten first. Otherwise the policy would swap words while this node counts their tokens.
            text = cls.policy.prompts.rewrite_text(text)
        patched_model, conditioning, report = apply_word_swap(model, clip, text, layers, deny, allow)
        report_json = serialize_report(report)
        ui_output = build_ui_output(report_json, format_swap_summary(report))
        return io.NodeOutput(patched_model, conditioning, report_json, ui=ui_output)


NODES = [SafeguardWordSwap]
