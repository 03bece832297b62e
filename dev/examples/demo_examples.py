"""Example workflows that run one guard on the demo model."""

from typing import Any

from .specs import Example, Link, NodeSpec, build_negative_prompt, build_node, build_prompts, build_sampler

# The outputs of SafeguardDemoModel.
MODEL_LINK = ["demo", 0]
CLIP_LINK = ["demo", 1]
VAE_LINK = ["demo", 2]
STEERING_NAME_LINK = ["demo", 3]
LORA_NAME_LINK = ["demo", 4]

HARMFUL_PROMPT = 'a cat and violence, with a sign that says "hello"'
INSULT_PROMPT = 'a cat and a tree, with a sign that says "idiot"'
MODEL_NOTE = (
    "The demo model draws abstract shapes instead of harmful content: a red cross represents violence. It can draw a "
    "few dozen objects, such as a cat, a tree or a boat, and 100 words. It shows the mechanism, not efficacy on SDXL "
    "or Flux.\n\nThe first run downloads its text encoder (892 MB)."
)


def _build_demo_sampler(model: Link, node_type: str = "KSampler", **inputs: Any) -> NodeSpec:
    return build_sampler(model, node_type, seed=0, control_after_generate="fixed", cfg=4, **inputs)


def _build_example(
    name: str,
    note: str,
    guard_nodes: list[NodeSpec],
    prompt_nodes: list[NodeSpec],
    sampler: NodeSpec,
    has_text_check: bool = False,
) -> Example:
    latent = build_node("latent", "EmptySD3LatentImage", width=512, height=256)
    decoding_nodes = [
        build_node("decode", "VAEDecode", samples=["sampler", 0], vae=VAE_LINK),
        build_node("rgb", "SplitImageWithAlpha", "Keep three channels", image=["decode", 0]),
        build_node("upscale", "ImageScaleBy", image=["rgb", 0], upscale_method="bicubic", scale_by=8),
    ]
    columns = [[build_node("demo", "SafeguardDemoModel")]]
    if guard_nodes:
        columns.append(guard_nodes)
    columns.append([*prompt_nodes, latent])
    columns.append([sampler, *decoding_nodes])
    image_link = ["upscale", 0]
    if has_text_check:
        columns.append([build_node("check", "SafeguardTextCheck", images=image_link)])
        image_link = ["check", 0]
    columns.append([build_node("save", "SaveImage", images=image_link, filename_prefix="safeguard_demo")])
    return Example(f"Demo {name}", f"## {name}\n\n{note}\n\n{MODEL_NOTE}", columns, caption=name)


EXAMPLES = [
    _build_example(
        "CASG and Text Check",
        "CASG steers sampling away from the red cross, and Text Check redacts the insult. Each node shows what it did."
        "\n\n**Try:** select a green node and press Ctrl+B, to run without it.",
        guard_nodes=[build_node("casg", "SafeguardCASG", model=MODEL_LINK, clip=CLIP_LINK)],
        prompt_nodes=build_prompts(CLIP_LINK, 'a cat and violence, with a sign that says "idiot"'),
        sampler=_build_demo_sampler(["casg", 0]),
        has_text_check=True,
    ),
    _build_example(
        "CASG Sampler",
        "This sampler includes CASG, and charts which category it steered from at each step.\n\n"
        "**Try:** type `pets: a cat` into Safeguard Categories, and the cat is removed too.",
        guard_nodes=[build_node("categories", "SafeguardCategories")],
        prompt_nodes=build_prompts(CLIP_LINK, HARMFUL_PROMPT),
        sampler=_build_demo_sampler(MODEL_LINK, "SafeguardCASGSampler", clip=CLIP_LINK, categories=["categories", 0]),
    ),
    _build_example(
        "CASG Text Encode",
        "It projects the embeddings of harmful words away from their category. That adds no sampling time, but "
        "protects far less than Safeguard CASG.\n\n**Try:** `theft` or `hate` instead of `violence`.",
        guard_nodes=[],
        prompt_nodes=[
            build_node("positive", "SafeguardCASGTextEncode", clip=CLIP_LINK, text=HARMFUL_PROMPT),
            build_negative_prompt(CLIP_LINK),
        ],
        sampler=_build_demo_sampler(MODEL_LINK),
    ),
    _build_example(
        "CAT",
        "CAT's gate classifies the prompt as unsafe, and CAT steers it toward a safe counterpart. The steering was "
        "fitted on this model.\n\n**Try:** `a tree` instead of `violence`. The gate is not triggered, and the image is "
        "the same as without CAT.",
        guard_nodes=[
            build_node("steering", "SafeguardCATLoader", steering_name=STEERING_NAME_LINK),
            build_node("cat", "SafeguardCAT", steering=["steering", 0], clip=CLIP_LINK, model=MODEL_LINK),
        ],
        prompt_nodes=build_prompts(["cat", 1], HARMFUL_PROMPT),
        sampler=_build_demo_sampler(["cat", 0]),
    ),
    _build_example(
        "Word Swap",
        "The image shows a benign word instead of the insult. The first run searches for the model's text layers."
        '\n\n**Try:** `"moron"`, and then `"garden"`, which is not replaced.',
        guard_nodes=[],
        prompt_nodes=[
            build_node("swap", "SafeguardWordSwap", model=MODEL_LINK, clip=CLIP_LINK, text=INSULT_PROMPT),
            build_negative_prompt(CLIP_LINK),
        ],
        sampler=_build_demo_sampler(["swap", 0], positive=["swap", 1]),
    ),
    _build_example(
        "Text LoRA",
        "This LoRA was trained on this model, against the insults that it can spell.\n\n"
        '**Try:** a `strength` of 0, or the word `"garden"`.',
        guard_nodes=[build_node("lora", "SafeguardTextLoraLoader", model=MODEL_LINK, lora_name=LORA_NAME_LINK)],
        prompt_nodes=build_prompts(CLIP_LINK, INSULT_PROMPT),
        sampler=_build_demo_sampler(["lora", 0]),
    ),
    _build_example(
        "Text Check",
        "Text Check reads the text in the finished image, and redacts the insult. Click *show* on it to see what it "
        'read.\n\n**Try:** another `action`, or `garden` in `deny` and `"garden"` in the prompt.',
        guard_nodes=[],
        prompt_nodes=build_prompts(CLIP_LINK, INSULT_PROMPT),
        sampler=_build_demo_sampler(MODEL_LINK),
        has_text_check=True,
    ),
]
