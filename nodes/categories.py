"""The node that selects the harm categories for CASG."""

from comfy_api.latest import io

from ..models import categories
from .common import NODE_CATEGORY, SEARCH_ALIASES, CategoriesSocket


class SafeguardCategories(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardCategories",
            display_name="Safeguard Categories",
            category=NODE_CATEGORY,
            description="Selects the harm categories that CASG steers away from.",
            search_aliases=[*SEARCH_ALIASES, "keywords"],
            inputs=[
                io.Combo.Input(
                    "preset",
                    options=list(categories.KEYWORD_SETS),
                    tooltip="default: the paper's seven categories with their keywords. "
                    "coarse: only their names. synonym: one synonym per category. fine: six keywords per category. "
                    "none: only those in 'custom'.",
                ),
                io.String.Input(
                    "custom",
                    multiline=True,
                    default="",
                    placeholder="spiders: spider, tarantula, cobweb",
                    tooltip="Custom categories, one per line, as 'name: word, word'. "
                    "Use a preset category's name to add keywords to it.",
                ),
            ],
            outputs=[CategoriesSocket.Output(display_name="categories", tooltip="Connect to a Safeguard CASG node.")],
        )

    @classmethod
    def execute(cls, preset: str, custom: str) -> io.NodeOutput:
        return io.NodeOutput(categories.build_categories(preset, custom))


NODES = [SafeguardCategories]
