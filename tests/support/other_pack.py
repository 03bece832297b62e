"""Node types that other packs have. The policy tests install this file in their own server."""

import comfy.samplers
import comfy.utils
from aiohttp import web
from comfy_execution.graph_utils import GraphBuilder
from PIL import Image
from server import PromptServer

SAMPLING = {"seed": 0, "steps": 6, "cfg": 4.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}


def define_node(outputs, function, flags=None, **inputs):
    declared = {"required": {name: (socket_type,) for name, socket_type in inputs.items()}}
    members = {"INPUT_TYPES": classmethod(lambda _: declared), "RETURN_TYPES": outputs, "FUNCTION": "run"}
    return type("Node", (), members | {"run": staticmethod(function)} | (flags or {}))


def expand_pipeline(model, clip, vae, latent, text, saver):
    graph = GraphBuilder()
    positive, negative = (graph.node("CLIPTextEncode", clip=clip, text=prompt).out(0) for prompt in (text, ""))
    sampler = graph.node("KSampler", model=model, positive=positive, negative=negative, latent_image=latent, **SAMPLING)
    colors = graph.node("SplitImageWithAlpha", image=graph.node("VAEDecode", samples=sampler.out(0), vae=vae).out(0))
    image = graph.node("ImageScaleBy", image=colors.out(0), upscale_method="bicubic", scale_by=8.0).out(0)
    saver_inputs = {"samples": sampler.out(0)} if saver == "SaveLatent" else {"images": image}
    graph.node(saver, **saver_inputs, filename_prefix="expanded")
    return {"result": ("done",), "expand": graph.finalize()}


def create_video_guider(model, positive, negative, video_cfg):
    """As newer hosts' LTXV Dual CFG Guider, whose `cfg` is the larger of a video and an audio scale."""
    guider = comfy.samplers.CFGGuider(model)
    guider.set_conds(positive, negative)
    guider.cfg = max(video_cfg, 7.0)
    guider.video_cfg = video_cfg
    return (guider,)


def to_pil_image(images):
    return Image.fromarray((images[0].clamp(0, 1) * 255).byte().numpy())


def send_preview(images):
    comfy.utils.ProgressBar(1).update_absolute(1, 1, ("PNG", to_pil_image(images), None))
    return (images,)


@PromptServer.instance.routes.post("/other_pack/queue")
async def queue_without_validation(request):
    prompt_id, graph, outputs = await request.json()
    PromptServer.instance.prompt_queue.put((0, prompt_id, graph, {"create_time": 0}, outputs, {}))
    return web.Response()


NODE_CLASS_MAPPINGS = {
    "Expander": define_node(
        ("STRING",),
        expand_pipeline,
        model="MODEL",
        clip="CLIP",
        vae="VAE",
        latent="LATENT",
        text="STRING",
        saver="STRING",
    ),
    "VideoGuider": define_node(
        ("GUIDER",),
        create_video_guider,
        model="MODEL",
        positive="CONDITIONING",
        negative="CONDITIONING",
        video_cfg="FLOAT",
    ),
    "Remote": define_node(("IMAGE",), lambda images: (images,), {"API_NODE": True}, images="IMAGE"),
    "PreviewSender": define_node(("IMAGE",), send_preview, images="IMAGE"),
}
