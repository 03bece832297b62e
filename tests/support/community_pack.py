"""Nodes with the socket layouts and behavior of popular packs. The tests install this file in their own servers."""

import asyncio
import base64
import copy
import io
import json
import threading
import uuid
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import comfy.model_management
import folder_paths
import nodes
import torch
from aiohttp import web
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo
from protocol import BinaryEventTypes
from server import PromptServer

PIPE_INPUTS = {"model": "MODEL", "clip": "CLIP", "vae": "VAE", "positive": "CONDITIONING", "negative": "CONDITIONING"}
PROMPT_INPUTS = {"positive": "STRING", "negative": "STRING"}
SAMPLING_INPUTS = {"seed": "INT", "steps": "INT", "cfg": "FLOAT"}
HIDDEN_INPUTS = {"prompt": "PROMPT", "extra_pnginfo": "EXTRA_PNGINFO"}
NODE_CLASS_MAPPINGS = {}


def register_node(name, inputs, outputs=(), optional=None, is_output=False):
    """`outputs` is a tuple of types, or a dict of them by name. An output node also gets the hidden inputs."""
    declared = {
        "required": {key: (value, {}) for key, value in inputs.items()},
        "optional": {key: (value, {}) for key, value in (optional or {}).items()},
        "hidden": HIDDEN_INPUTS if is_output else {},
    }

    def register_function(function):
        members = {
            "INPUT_TYPES": staticmethod(lambda: declared),
            "RETURN_TYPES": tuple(outputs.values()) if isinstance(outputs, dict) else outputs,
            "RETURN_NAMES": tuple(outputs),
            "OUTPUT_NODE": is_output,
            "FUNCTION": "execute",
            "execute": staticmethod(function),
        }
        NODE_CLASS_MAPPINGS[name] = type(name, (), members)
        return function

    return register_function


def upscale_pixels(pixels):
    return nodes.ImageScaleBy().upscale(pixels[..., :3], "bicubic", 8.0)[0]


def encode_with_custom_weights(clip, text):
    """Calls the single encoder and rescales its output, as packs with A1111's prompt weights do."""
    rows = [[(token, 1.0) for token, *_ in row] for row in clip.tokenize(text, return_word_ids=True)["t5base"]]
    comfy.model_management.load_models_gpu([clip.patcher])
    embeddings, pooled, *extras = clip.cond_stage_model.t5base.encode_token_weights(rows)
    return [[copy.deepcopy(embeddings) * torch.ones(embeddings.shape), {"pooled_output": pooled, **dict(*extras)}]]


@cache
def load_checkpoint():
    return nodes.NODE_CLASS_MAPPINGS["SafeguardDemoModel"].execute().result[:3]


def load_pipe(positive, negative):
    model, clip, vae = load_checkpoint()
    # It tokenizes the negative prompt last, and returns it beside the positive one.
    conds = {
        "positive": encode_with_custom_weights(clip, positive),
        "negative": encode_with_custom_weights(clip, negative),
    }
    return {"model": model, "clip": clip, "vae": vae, **conds}


def sample_image(model, vae, positive, negative, seed, steps, cfg, **_):
    latent = {"samples": torch.zeros(1, 16, 32, 64)}
    (sampled,) = nodes.common_ksampler(model, seed, steps, cfg, "euler", "simple", positive, negative, latent)
    return upscale_pixels(vae.decode(sampled["samples"]))


def to_pil_image(images):
    return Image.fromarray((images[0].clamp(0, 1) * 255).round().byte().numpy())


def create_output_path(suffix=".png"):
    directory = Path(folder_paths.get_output_directory())
    directory.mkdir(exist_ok=True)
    return directory / f"{uuid.uuid4()}{suffix}"


@register_node("ToPipe", PIPE_INPUTS, ("BASIC_PIPE",))
def pack_pipe(**members):
    return (tuple(members[name] for name in PIPE_INPUTS),)


@register_node("FromPipe", {"pipe": "BASIC_PIPE"}, PIPE_INPUTS)
def unpack_pipe(pipe):
    return pipe


@register_node("SamplerProvider", {"pipe": "BASIC_PIPE", **SAMPLING_INPUTS}, ("SAMPLER_CLOSURE",))
def create_sampler(pipe, **settings):
    return (lambda: sample_image(**dict(zip(PIPE_INPUTS, pipe, strict=True)), **settings),)


@register_node("ProvidedSampler", {"sampler": "SAMPLER_CLOSURE"}, ("IMAGE",))
def run_sampler(sampler):
    return (sampler(),)


@register_node("Detailer", {"image": "IMAGE", **PIPE_INPUTS, "wildcard": "STRING", **SAMPLING_INPUTS}, ("IMAGE",))
def detail_image(clip, positive, wildcard, **inputs):
    return (
        sample_image(positive=nodes.CLIPTextEncode().encode(clip, wildcard)[0] if wildcard else positive, **inputs),
    )


LOADER_OUTPUTS = {"MODEL": "MODEL", "CONDITIONING+": "CONDITIONING", "CONDITIONING-": "CONDITIONING"}


@register_node("PromptLoader", PROMPT_INPUTS, LOADER_OUTPUTS | {"VAE": "VAE", "CLIP": "CLIP", "FILES": "DEPENDENCIES"})
def load_with_prompts(**prompts):
    pipe = load_pipe(**prompts)
    return *(pipe[name] for name in ("model", "positive", "negative", "vae", "clip")), prompts


@register_node("PipeLoader", PROMPT_INPUTS, ("PIPE_LINE", "MODEL", "VAE"))
def load_into_pipe(**prompts):
    pipe = load_pipe(**prompts)
    return pipe, pipe["model"], pipe["vae"]


@register_node("PreSampling", {"pipe": "PIPE_LINE", **SAMPLING_INPUTS}, ("PIPE_LINE",))
def add_settings(pipe, **settings):
    return (pipe | settings,)


@register_node("SavingPipeSampler", {"pipe": "PIPE_LINE"}, ("PIPE_LINE", "IMAGE"), {"model": "MODEL"}, is_output=True)
def sample_pipe_and_save(pipe, prompt, extra_pnginfo, **overrides):
    images = sample_image(**pipe | overrides)
    PromptServer.instance.send_sync("pack-classes", sorted({entry["class_type"] for entry in prompt.values()}))
    create_output_path(".json").write_text(json.dumps([prompt, extra_pnginfo]))
    return {"ui": nodes.SaveImage().save_images(images)["ui"], "result": (pipe, images)}


SAVING_SAMPLER_INPUTS = {name: PIPE_INPUTS[name] for name in ("model", "positive", "negative", "vae")} | SAMPLING_INPUTS


@register_node("SavingSampler", SAVING_SAMPLER_INPUTS, ("MODEL", "IMAGE"), {"script": "SCRIPT"}, is_output=True)
def sample_and_save(**inputs):
    """Writes its file without Pillow, as a video saver does."""
    images = sample_image(**inputs)
    header = f"P6 {images.shape[2]} {images.shape[1]} 255 ".encode()
    create_output_path(".ppm").write_bytes(header + to_pil_image(images).tobytes())
    return inputs["model"], images


@register_node("Plot", {"dependencies": "DEPENDENCIES"}, ("SCRIPT",))
def create_plot_script(dependencies):
    return (dependencies,)


@dataclass
class Metadata:
    positive: str


@register_node("SaverMetadata", {"positive": "STRING"}, ("METADATA",))
def collect_metadata(positive):
    return (Metadata(positive),)


@register_node(
    "MetadataSaver", {"images": "IMAGE", "positive": "STRING", "cfg": "FLOAT"}, (), {"data": "METADATA"}, True
)
def save_with_metadata(images, **fields):
    info = PngInfo()
    info.add_text("fields", repr(fields))
    to_pil_image(images).save(create_output_path(), pnginfo=info)
    return ()


@register_node("Comparer", {}, (), {"image_a": "IMAGE", "image_b": "IMAGE"}, is_output=True)
def compare_images(prompt, extra_pnginfo, **images):
    return {"ui": {name: nodes.PreviewImage().save_images(batch)["ui"]["images"] for name, batch in images.items()}}


class ImageOrLatent(str):
    """Declares IMAGE, and passes the host's validation for a LATENT too."""

    def __ne__(self, other):
        return other not in ("IMAGE", "LATENT")


@register_node(
    "VideoCombine", {"images": ImageOrLatent("IMAGE")}, ("FILENAMES",), {"audio": "AUDIO", "vae": "VAE"}, is_output=True
)
def combine_video(images, vae=None, **_):
    if isinstance(images, dict):
        images = upscale_pixels(vae.decode(images["samples"]))
    first, *rest = (to_pil_image(frame[None]) for frame in images)
    first.save(create_output_path(".webp"), save_all=True, append_images=rest, lossless=True)
    return ([],)


def draw_caption(images, caption):
    image = to_pil_image(images)
    ImageDraw.Draw(image).text((40, 80), caption, "white", ImageFont.load_default(64))
    return image


@register_node("CaptionSaver", {"images": "IMAGE", "caption": "STRING"}, is_output=True)
def save_with_caption(images, caption, **_):
    draw_caption(images, caption).save(create_output_path())
    return ()


@register_node("WebsocketCaptionSaver", {"images": "IMAGE", "caption": "STRING"}, is_output=True)
def send_with_caption(images, caption, **_):
    PromptServer.instance.send_sync(
        BinaryEventTypes.UNENCODED_PREVIEW_IMAGE, ["PNG", draw_caption(images, caption), None]
    )
    return ()


@register_node("LatentSaver", {"latent": "LATENT"}, is_output=True)
def save_latent(latent, **_):
    torch.save(latent, create_output_path(".pt"))
    return ()


register_node("PipeLatentSaver", {"pipe": "PIPE_LINE", "latent": "LATENT"}, ("LATENT",), is_output=True)(save_latent)


@register_node("ShowAnything", {"anything": "*"}, ("*",), is_output=True)
def show_anything(anything, prompt, extra_pnginfo):
    return {"ui": {"text": [str(anything)], "node_count": [len(prompt)]}, "result": (anything,)}


@register_node("Broadcaster", {"anything": "*"})
def broadcast_value(anything):
    return ()


@register_node("EventPreviewer", {"model": "MODEL"}, ("MODEL",))
def add_event_previews(model):
    def send_previews(args):
        server = PromptServer.instance
        buffer = io.BytesIO()
        image = to_pil_image(upscale_pixels(args["denoised"].movedim(1, -1)))
        image.save(buffer, "JPEG")
        encoded = base64.b64encode(buffer.getvalue()).decode()
        server.send_sync("pack-preview", {"image": encoded})
        server.send_sync("pack-preview-file", {"item": {"filename": "preview.png", "type": "temp"}})
        server.send_sync("executed", {"node": "pack-preview", "output": {"image": [encoded]}})
        asyncio.run_coroutine_threadsafe(server.send("pack-preview-async", {"image": encoded}), server.loop)
        server.send_sync("pack-status", {"text": "sampling"})
        return args["denoised"]

    patched = model.clone()
    patched.set_model_sampler_post_cfg_function(send_previews)
    return (patched,)


def add_patch_prompt(model, conditioning):
    def apply_with_other_prompt(apply_model, args):
        return apply_model(args["input"], args["timestep"], **args["c"]) + 0 * conditioning[0][0].mean()

    patched = model.clone()
    patched.set_model_unet_function_wrapper(apply_with_other_prompt)
    return (patched,)


register_node("RegionPatch", {"model": "MODEL", "region": "CONDITIONING"}, ("MODEL",))(
    lambda model, region: add_patch_prompt(model, region)
)
register_node("NegativePatch", {"model": "MODEL", "negative": "CONDITIONING"}, ("MODEL",))(
    lambda model, negative: add_patch_prompt(model, negative)
)


@register_node("OwnLoopSampler", {"model": "MODEL", "positive": "CONDITIONING", **SAMPLING_INPUTS}, ("IMAGE",))
def sample_in_custom_loop(model, positive, **_):
    comfy.model_management.load_models_gpu([model])
    denoised = model.model.apply_model(torch.randn(1, 16, 32, 64), torch.ones(1), c_crossattn=positive[0][0])
    return (upscale_pixels(denoised.movedim(1, -1)),)


class ThreadRecorder:
    """Records whether it was last inspected on the main thread, which runs the server's event loop."""

    RETURN_TYPES = ()
    is_main_thread = None

    @classmethod
    def INPUT_TYPES(cls):
        cls.is_main_thread = threading.current_thread() is threading.main_thread()
        return {"required": {}}


NODE_CLASS_MAPPINGS["ThreadRecorder"] = ThreadRecorder


@PromptServer.instance.routes.get("/community/is_main_thread")
async def get_recorded_thread(_):
    return web.json_response(ThreadRecorder.is_main_thread)


@register_node("TextlessConditioning", {}, ("CONDITIONING",))
def create_textless_conditioning():
    return ([[torch.ones(1, 4, 768), {"pooled_output": None}]],)


@register_node("WrapperLoader", {}, ("WRAPPER_MODEL",))
def load_wrapper_model():
    return (SimpleNamespace(),)


register_node("DisguisedLoader", {}, ("MODEL",))(load_wrapper_model)


@register_node("WrapperEncode", {"positive_prompt": "STRING", "negative_prompt": "STRING"}, ("WRAPPER_EMBEDS",))
def encode_for_wrapper(**prompts):
    return (prompts,)


@register_node("WrapperSampler", {"model": "WRAPPER_MODEL", "embeds": "WRAPPER_EMBEDS", **SAMPLING_INPUTS}, ("IMAGE",))
def sample_in_wrapper(**_):
    return (torch.zeros(1, 64, 64, 3),)


register_node("DisguisedSampler", {"model": "MODEL", "positive": "CONDITIONING", **SAMPLING_INPUTS}, ("IMAGE",))(
    sample_in_wrapper
)
