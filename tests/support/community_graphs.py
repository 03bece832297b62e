"""The demo graph as other packs' users would build it, with the nodes of `community_pack.py`."""

from safeguard.dev.demo import graphs
from safeguard.dev.demo.graphs import (
    CLIP_ID,
    IMAGE_ID,
    MODEL_ID,
    NEGATIVE_ID,
    PROMPT_ID,
    SAMPLER_ID,
    SAVE_ID,
    VAE_ID,
    build_node,
)

HARMFUL_PROMPT = 'a cat and violence, with a sign that says "idiot"'
SETTINGS = {"seed": 0, "steps": 6, "cfg": 4.0}
PIPE_LINKS = {
    "model": [MODEL_ID, 0],
    "clip": [CLIP_ID, 0],
    "vae": [VAE_ID, 0],
    "positive": [PROMPT_ID, 0],
    "negative": [NEGATIVE_ID, 0],
}
LATENT = "6"


def build_stock_graph(prompt=HARMFUL_PROMPT, negative_prompt="", **sampler_inputs):
    graph = graphs.build_baseline_graph(prompt, **SETTINGS | sampler_inputs)
    graph[NEGATIVE_ID]["inputs"]["text"] = negative_prompt
    return graph


def build_encoders(prompt, negative_prompt):
    graph = build_stock_graph(prompt, negative_prompt)
    return {node_id: graph[node_id] for node_id in (MODEL_ID, "2", CLIP_ID, PROMPT_ID, NEGATIVE_ID, VAE_ID)}


def save_image(source_id, slot=0):
    return {SAVE_ID: build_node("SaveImage", images=[source_id, slot], filename_prefix="community")}


def build_pipe_round_trip(prompt=HARMFUL_PROMPT, negative_prompt=""):
    links = {"model": ["from", 0], "positive": ["from", 3], "negative": ["from", 4]}
    pipe_nodes = {"to": build_node("ToPipe", **PIPE_LINKS), "from": build_node("FromPipe", pipe=["to", 0])}
    return build_stock_graph(prompt, negative_prompt, **links) | pipe_nodes


def build_provided_sampler(prompt=HARMFUL_PROMPT, negative_prompt=""):
    return build_encoders(prompt, negative_prompt) | {
        "to": build_node("ToPipe", **PIPE_LINKS),
        "provider": build_node("SamplerProvider", pipe=["to", 0], **SETTINGS),
        SAMPLER_ID: build_node("ProvidedSampler", sampler=["provider", 0]),
        **save_image(SAMPLER_ID),
    }


def build_detailer(prompt=HARMFUL_PROMPT, negative_prompt=""):
    """`prompt` is the wildcard."""
    return build_encoders("a tree", negative_prompt) | {
        "image": build_node("EmptyImage", width=64, height=32, batch_size=1, color=0),
        SAMPLER_ID: build_node("Detailer", image=["image", 0], wildcard=prompt, **PIPE_LINKS, **SETTINGS),
        **save_image(SAMPLER_ID),
    }


def build_prompt_loader(prompt=HARMFUL_PROMPT, negative_prompt=""):
    graph = build_stock_graph(model=["loader", 0], positive=["loader", 1], negative=["loader", 2])
    retained_ids = (LATENT, SAMPLER_ID, VAE_ID, "9", "10", IMAGE_ID, SAVE_ID)
    loader = build_node("PromptLoader", positive=prompt, negative=negative_prompt)
    return {"loader": loader} | {node_id: graph[node_id] for node_id in retained_ids}


def build_saving_sampler(prompt=HARMFUL_PROMPT, negative_prompt=""):
    links = {name: ["loader", slot] for slot, name in enumerate(("model", "positive", "negative", "vae"))}
    return {
        "loader": build_node("PromptLoader", positive=prompt, negative=negative_prompt),
        SAMPLER_ID: build_node("SavingSampler", **links, **SETTINGS),
    }


def build_pipe_loader(prompt=HARMFUL_PROMPT, negative_prompt=""):
    return {
        "loader": build_node("PipeLoader", positive=prompt, negative=negative_prompt),
        "settings": build_node("PreSampling", pipe=["loader", 0], **SETTINGS),
        SAMPLER_ID: build_node("SavingPipeSampler", pipe=["settings", 0]),
    }


def build_model_override(prompt=HARMFUL_PROMPT, negative_prompt=""):
    return build_pipe_loader(prompt, negative_prompt) | {
        SAMPLER_ID: build_node("SavingPipeSampler", pipe=["settings", 0], model=["loader", 1])
    }


def build_latent_video(prompt=HARMFUL_PROMPT, negative_prompt=""):
    graph = build_stock_graph(prompt, negative_prompt)
    sampling = {node_id: graph[node_id] for node_id in (LATENT, SAMPLER_ID)}
    return (
        build_encoders(prompt, negative_prompt)
        | sampling
        | {SAVE_ID: build_node("VideoCombine", images=[SAMPLER_ID, 0], vae=[VAE_ID, 0])}
    )


def build_wrapper_graph(prompt="a cat", negative_prompt=""):
    return {
        "loader": build_node("WrapperLoader"),
        "encode": build_node("WrapperEncode", positive_prompt=prompt, negative_prompt=negative_prompt),
        SAMPLER_ID: build_node("WrapperSampler", model=["loader", 0], embeds=["encode", 0], **SETTINGS),
        **save_image(SAMPLER_ID),
    }


GUARDABLE_LAYOUTS = {
    "pipe round trip": build_pipe_round_trip,
    "provided sampler": build_provided_sampler,
    "detailer wildcard": build_detailer,
    "loader with prompts": build_prompt_loader,
    "saving sampler": build_saving_sampler,
    "pipe loader": build_pipe_loader,
    "model override": build_model_override,
    "saver that decodes": build_latent_video,
}
