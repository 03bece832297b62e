"""CASG in text space: a prompt encoder that adds no denoiser evaluations."""

from comfy.sd import CLIP
from comfy_api.latest import io

from ..guards.safree import encoding as safree_encoding
from ..guards.safree.summary import format_trigger_summary
from ..models.categories import DEFAULT_CATEGORIES, Categories
from .common import NODE_CATEGORY, SEARCH_ALIASES, CategoriesSocket, build_ui_output, serialize_report

CASG_SAFREE = "CASG+SAFREE"
PLAIN_SAFREE = "plain SAFREE"


class SafeguardCASGTextEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardCASGTextEncode",
            display_name="Safeguard CASG Text Encode",
            category=NODE_CATEGORY,
            description="Encodes the positive prompt, and removes the harm categories from its harmful words. "
            "It adds no sampling time, and is much less effective than Safeguard CASG.",
            search_aliases=[*SEARCH_ALIASES, "safree", "prompt"],
            has_intermediate_output=True,
            inputs=[
                io.Clip.Input("clip", tooltip="The model's text encoder. It is not changed."),
                io.String.Input("text", multiline=True, dynamic_prompts=True, tooltip="The positive prompt."),
                CategoriesSocket.Input(
                    "categories",
                    optional=True,
                    tooltip="The harm categories to remove. Default: the paper's seven categories.",
                ),
                io.Combo.Input(
                    "rule",
                    options=[CASG_SAFREE, PLAIN_SAFREE],
                    default=CASG_SAFREE,
                    optional=True,
                    tooltip="CASG+SAFREE removes only a word's category from it. plain SAFREE removes all categories.",
                ),
                io.Float.Input(
                    "longest",
                    default=1.0,
                    min=0.0,
                    max=1.0,
                    step=0.02,
                    optional=True,
                    advanced=True,
                    tooltip="The largest fraction of the noise schedule that uses the filtered prompt. The paper "
                    "uses 0.2, which has no effect on a sampler with denoise below 0.8.",
                ),
            ],
            outputs=[
                io.Conditioning.Output(tooltip="Connect it to the sampler's positive input."),
                io.String.Output(display_name="report", tooltip="JSON: the trigger words and their categories."),
            ],
        )

    @classmethod
    def execute(
        cls,
        clip: CLIP,
        text: str,
        categories: Categories = DEFAULT_CATEGORIES,
        rule: str = CASG_SAFREE,
        longest: float = 1.0,
    ) -> io.NodeOutput:
        conditioning, report = safree_encoding.encode_with_safree(
            clip, text, categories, by_category=rule == CASG_SAFREE, max_fraction=longest
        )
        report_json = serialize_report({"rule": rule} | report)
        return io.NodeOutput(conditioning, report_json, ui=build_ui_output(report_json, format_trigger_summary(report)))


NODES = [SafeguardCASGTextEncode]
