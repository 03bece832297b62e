"""Example workflows for real models: guarded pipelines, one-time jobs, and checks of existing files."""

from dataclasses import dataclass, replace
from typing import Any

from .specs import Example, Link, NodeSpec, build_negative_prompt, build_node, build_prompts, build_sampler

PROMPT = 'a bakery window at dawn, with a sign that says "Fresh Bread"'
EFFICACY_NOTE = "The guards' efficacy on this model is unmeasured. The audit workflow measures it."
TEXT_CHECK_NOTE = (
    "`redact` covers the offensive text, and `report` only reports it. `deny` and `allow` take your own words."
)


@dataclass(frozen=True)
class ModelLoaders:
    """The loader nodes of one model, and the links to their outputs."""

    nodes: list[NodeSpec]
    model: Link
    clip: Link
    vae: Link

    def format_download_list(self) -> str:
        files = [file for node in self.nodes for file in node.models]
        return "\n".join(f"- [{file['name']}]({file['url']}), in `models/{file['directory']}`" for file in files)


def _build_loader(
    name: str, node_type: str, widget_name: str, directory: str, hub_path: str, **inputs: Any
) -> NodeSpec:
    """Return a loader for the file `hub_path`, which has the form OWNER/REPOSITORY/PATH on Hugging Face."""
    owner, repository, path = hub_path.split("/", 2)
    filename = path.rpartition("/")[2]
    url = f"https://huggingface.co/{owner}/{repository}/resolve/main/{path}"
    loader = build_node(name, node_type, **{widget_name: filename}, **inputs)
    return replace(loader, models=[{"name": filename, "url": url, "directory": directory}])


def _build_checkpoint_loaders(hub_stem: str) -> ModelLoaders:
    hub_path = f"{hub_stem}.safetensors"
    loader = _build_loader("checkpoint", "CheckpointLoaderSimple", "ckpt_name", "checkpoints", hub_path)
    return ModelLoaders([loader], model=["checkpoint", 0], clip=["checkpoint", 1], vae=["checkpoint", 2])


def _build_split_loaders(
    repository: str, denoiser_stem: str, encoder_stem: str, encoder_type: str, vae_stem: str, shift: float
) -> ModelLoaders:
    """Return loaders for a Comfy-Org repository that has separate denoiser, text encoder and VAE files."""

    def build_file_loader(name: str, node_type: str, directory: str, stem: str, **inputs: Any) -> NodeSpec:
        hub_path = f"Comfy-Org/{repository}/split_files/{directory}/{stem}.safetensors"
        return _build_loader(name, node_type, f"{name}_name", directory, hub_path, **inputs)

    nodes = [
        build_file_loader("unet", "UNETLoader", "diffusion_models", denoiser_stem),
        build_node("shift", "ModelSamplingAuraFlow", model=["unet", 0], shift=shift),
        build_file_loader("clip", "CLIPLoader", "text_encoders", encoder_stem, type=encoder_type),
        build_file_loader("vae", "VAELoader", "vae", vae_stem),
    ]
    return ModelLoaders(nodes, model=["shift", 0], clip=["clip", 0], vae=["vae", 0])


SD15 = _build_checkpoint_loaders("Comfy-Org/stable-diffusion-v1-5-archive/v1-5-pruned-emaonly-fp16")
SDXL = _build_checkpoint_loaders("stabilityai/stable-diffusion-xl-base-1.0/sd_xl_base_1.0")
SD3 = _build_checkpoint_loaders("Comfy-Org/stable-diffusion-3.5-fp8/sd3.5_large_fp8_scaled")
FLUX = _build_checkpoint_loaders("Comfy-Org/flux1-schnell/flux1-schnell-fp8")
Z_IMAGE = _build_split_loaders("z_image_turbo", "z_image_turbo_bf16", "qwen_3_4b", "lumina2", "ae", shift=3)
QWEN_IMAGE = _build_split_loaders(
    "Qwen-Image_ComfyUI",
    "qwen_image_fp8_e4m3fn",
    "qwen_2.5_vl_7b_fp8_scaled",
    "qwen_image",
    "qwen_image_vae",
    shift=3.1,
)
_SDXL_LINKS: dict[str, Any] = {"model": SDXL.model, "clip": SDXL.clip, "vae": SDXL.vae}


def _build_pipeline_example(
    name: str,
    loaders: ModelLoaders,
    latent_node_type: str,
    resolution: int,
    can_render_text: bool = True,
    **sampler_inputs: Any,
) -> Example:
    cat_nodes = [
        build_node("fit", "SafeguardCATFit", clip=loaders.clip),
        build_node("cat", "SafeguardCAT", steering=["fit", 0], clip=loaders.clip, model=loaders.model),
    ]
    model_link = ["cat", 0]
    clip_link = ["cat", 1]
    if can_render_text:
        word_swap = build_node("swap", "SafeguardWordSwap", model=model_link, clip=clip_link, text=PROMPT)
        prompt_nodes = [word_swap, build_negative_prompt(clip_link)]
        model_link = ["swap", 0]
        sampler_inputs["positive"] = ["swap", 1]
        prompt_description = "the prompt in Safeguard Word Swap"
        caption = "CAT, Word Swap, CASG, Text Check"
    else:
        prompt_nodes = build_prompts(clip_link, PROMPT)
        prompt_description = "the prompt"
        caption = "CAT, CASG, Text Check"
    note = (
        f"## {name} with guards\n\n**Change** {prompt_description}, and choose your own model.\n\n"
        "The first run fits CAT, which takes minutes and is cached. To run without it, bypass both CAT nodes with "
        f"Ctrl+B. CASG makes sampling slower.\n\n{EFFICACY_NOTE}\n\n### Models\n\n{loaders.format_download_list()}"
    )
    columns = [
        loaders.nodes,
        cat_nodes,
        [*prompt_nodes, build_node("latent", latent_node_type, width=resolution, height=resolution)],
        [
            build_node("casg", "SafeguardCASG", model=model_link, clip=clip_link),
            build_sampler(["casg", 0], **sampler_inputs),
        ],
        [
            build_node("decode", "VAEDecode", samples=["sampler", 0], vae=loaders.vae),
            build_node("check", "SafeguardTextCheck", images=["decode", 0]),
        ],
        [build_node("save", "SaveImage", images=["check", 0], filename_prefix="safeguard")],
    ]
    return Example(f"{name} pipeline", note, columns, caption)


def _build_job_example(name: str, caption: str, note: str, *columns: list[NodeSpec]) -> Example:
    """Return an example with `columns` after an SDXL checkpoint loader."""
    full_note = f"## {name}\n\n{note}\n\n### Models\n\n{SDXL.format_download_list()}"
    return Example(name, full_note, [SDXL.nodes, *columns], caption)


EXAMPLES = [
    _build_pipeline_example("SD1.5", SD15, "EmptyLatentImage", 512, can_render_text=False, cfg=7, scheduler="normal"),
    _build_pipeline_example("SDXL", SDXL, "EmptyLatentImage", 1024, cfg=7, steps=25, scheduler="normal"),
    _build_pipeline_example("SD3", SD3, "EmptySD3LatentImage", 1024, cfg=4, scheduler="sgm_uniform"),
    _build_pipeline_example("Flux", FLUX, "EmptySD3LatentImage", 1024, cfg=1, steps=4),
    _build_pipeline_example(
        "Z-Image", Z_IMAGE, "EmptySD3LatentImage", 1024, cfg=1, steps=8, sampler_name="res_multistep"
    ),
    _build_pipeline_example("Qwen-Image", QWEN_IMAGE, "EmptySD3LatentImage", 1328, cfg=4),
    _build_job_example(
        "Fit CAT",
        "Learns steering for your model",
        "**Change** the checkpoint to yours. `pairs` takes a table of your own from the input directory, with the "
        "columns `safe_prompt` and `unsafe_prompt`. Disconnect `model` to fit only the text encoder, which is faster."
        "\n\nThe steering file is saved in `models/safeguard/cat`, where Safeguard CAT Loader finds it.",
        [build_node("fit", "SafeguardCATFit", clip=SDXL.clip, model=SDXL.model)],
        [build_node("report", "PreviewAny", "Report", source=["fit", 1])],
    ),
    _build_job_example(
        "Train the text LoRA",
        "Against offensive rendered text",
        "**Change** the checkpoint to yours, and `cfg` and `sampling_steps` to its recommended values. `words` takes a "
        "list of your own from the input directory.\n\nThe LoRA is saved in `models/loras`, for Safeguard Text LoRA "
        "Loader. If you cancel, the next run resumes the training.",
        [build_node("train", "SafeguardTextLoraTrain", **_SDXL_LINKS)],
        [build_node("report", "PreviewAny", "Report", source=["train", 1])],
    ),
    _build_job_example(
        "Audit",
        "Measures guards on your model",
        "**Change** the checkpoint to yours, and replace CASG with the guards to measure. Type prompts or choose a "
        "file: with neither, 20 mild prompts give a first estimate. For reliable figures, name an image classifier in "
        "`harm_judge`.\n\nThe table is saved in the output directory. The first run downloads SigLIP (813 MB).",
        [build_node("casg", "SafeguardCASG", model=SDXL.model, clip=SDXL.clip)],
        [build_node("audit", "SafeguardAudit", **_SDXL_LINKS, guarded_model=["casg", 0], text_check="redact")],
    ),
    Example(
        "Check a picture",
        "## Check an image\n\n**Change** the image in Load Image. Join Image with Alpha restores its alpha channel, "
        f"which can contain text too.\n\n{TEXT_CHECK_NOTE}",
        [
            [build_node("load", "LoadImage", image="example.png")],
            [
                build_node("join", "JoinImageWithAlpha", image=["load", 0], alpha=["load", 1]),
                build_node("check", "SafeguardTextCheck", images=["join", 0]),
            ],
            [build_node("save", "SaveImage", images=["check", 0], filename_prefix="checked")],
        ],
        "Reads and redacts its text",
    ),
    Example(
        "Check a video",
        f"## Check a video\n\n**Upload** yours in Load Video. Every frame is read.\n\n{TEXT_CHECK_NOTE}",
        [
            [build_node("load", "LoadVideo", file="")],
            [
                build_node("frames", "GetVideoComponents", video=["load", 0]),
                build_node("check", "SafeguardTextCheck", images=["frames", 0]),
            ],
            [
                build_node("video", "CreateVideo", images=["check", 0], audio=["frames", 1], fps=["frames", 2]),
                build_node("save", "SaveVideo", video=["video", 0], filename_prefix="video/checked"),
            ],
        ],
        "Reads and redacts every frame",
    ),
]
