"""The strict LoRA loader, on small models of each family."""

import json
import re

import comfy.lora
import comfy.sd
import folder_paths
import pytest
import torch
from safetensors.torch import save_file

from safeguard.dev.client import GraphError
from safeguard.dev.demo import graphs
from safeguard.dev.environment import MODELS_DIRECTORY
from safeguard.dev.random_models import get_small_pipeline
from safeguard.nodes.text_lora import SafeguardTextLoraLoader

from support.steerings import encode_prompt, run_ksampler

# Per family: a layer's ComfyUI name, its diffusers name, and the rows of a fused weight that the latter refers to.
LAYERS = {
    "SD1.5": (
        "middle_block.1.transformer_blocks.0.attn2.to_out.0",
        "unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0",
        None,
    ),
    "SDXL": (
        "output_blocks.1.1.transformer_blocks.1.attn2.to_k",
        "unet.up_blocks.0.attentions.1.transformer_blocks.1.attn2.to_k",
        None,
    ),
    "SD3": ("joint_blocks.1.x_block.attn.qkv", "transformer.transformer_blocks.1.attn.to_k", slice(128, 256)),
    "Flux": ("double_blocks.1.txt_attn.qkv", "transformer.transformer_blocks.1.attn.add_v_proj", slice(128, 192)),
    "Flux2": ("double_blocks.0.img_attn.proj", "transformer.transformer_blocks.0.attn.to_out.0", None),
    "Z-Image": ("layers.1.attention.qkv", "transformer.layers.1.attention.to_q", slice(0, 256)),
    "Qwen-Image": ("transformer_blocks.1.attn.to_v", "transformer.transformer_blocks.1.attn.to_v", None),
}
# Per style: a function of the ComfyUI and the diffusers name, which returns (layer name, up suffix, down suffix).
KEY_STYLES = {
    "ComfyUI": lambda name, _: (f"diffusion_model.{name}", ".lora_up.weight", ".lora_down.weight"),
    "kohya": lambda name, _: (f"lora_unet_{name.replace('.', '_')}", ".lora_up.weight", ".lora_down.weight"),
    "the authors' scripts": lambda _, name: (name, ".lora.up.weight", ".lora.down.weight"),
    "diffusers": lambda _, name: (name, ".lora_B.weight", ".lora_A.weight"),
    "PEFT": lambda _, name: (f"base_model.model.{name.partition('.')[2]}", ".lora_B.x.weight", ".lora_A.x.weight"),
    "old diffusers": lambda _, name: (
        re.sub(r"\.(to_\w+)(\.0)?$", r".processor.\1", name),
        "_lora.up.weight",
        "_lora.down.weight",
    ),
}


@pytest.fixture
def lora_directory(tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loras", ([str(tmp_path)], {".safetensors"}))
    return tmp_path


def create_factors(out_features, in_features, rank=2):
    generator = torch.Generator().manual_seed(0)
    up = torch.randn(out_features, rank, generator=generator)
    down = torch.randn(rank, in_features, generator=generator)
    return up, down


def create_lora(layer_name, out_features, in_features):
    up, down = create_factors(out_features, in_features)
    return {f"{layer_name}.lora_up.weight": up, f"{layer_name}.lora_down.weight": down}


def save_and_load(directory, family, tensors, strength=1.0, metadata=None, file_name="input.safetensors"):
    save_file(tensors, directory / file_name, metadata)
    return SafeguardTextLoraLoader.execute(get_small_pipeline(family).model, file_name, strength)


def compute_weight_delta(model, layer_name):
    key = f"diffusion_model.{layer_name}.weight"
    ((weight, _), *patches) = model.get_key_patches()[key]
    return comfy.lora.calculate_weight(patches, torch.zeros(weight.shape), key)


@pytest.mark.parametrize("family", LAYERS)
def test_every_key_style_patches_only_referenced_weights(lora_directory, family):
    comfy_name, diffusers_name, row_slice = LAYERS[family]
    shape = get_small_pipeline(family).model.get_model_object(f"diffusion_model.{comfy_name}.weight").shape
    for index, (style, get_keys) in enumerate(KEY_STYLES.items()):
        expected = torch.zeros(shape)
        patched_rows = expected if row_slice is None or style in ("ComfyUI", "kohya") else expected[row_slice]
        up, down = create_factors(*patched_rows.shape)
        patched_rows += 0.5 * up @ down
        layer_name, up_suffix, down_suffix = get_keys(comfy_name, diffusers_name)
        tensors = {layer_name + up_suffix: up, layer_name + down_suffix: down}
        output = save_and_load(lora_directory, family, tensors, 0.5, file_name=f"{index}.safetensors")
        torch.testing.assert_close(compute_weight_delta(output[0], comfy_name), expected, msg=style)
        assert json.loads(output.ui["text"][0])["layers"] == [comfy_name]
    assert not get_small_pipeline(family).model.patches


@pytest.mark.parametrize("is_dora", [False, True])
def test_output_matches_stock_loader(lora_directory, is_dora):
    pipeline = get_small_pipeline("Flux")
    layer_name = "diffusion_model.double_blocks.0.img_attn.proj"
    tensors = create_lora(layer_name, 64, 64) | {f"{layer_name}.alpha": torch.tensor(0.5)}
    if is_dora:
        tensors[f"{layer_name}.dora_scale"] = torch.linspace(0.5, 2, 64)[:, None]
    stock_model, _ = comfy.sd.load_lora_for_models(pipeline.model, None, tensors, 0.8, 0)
    patched_model = save_and_load(lora_directory, "Flux", tensors, 0.8)[0]
    positive = encode_prompt(pipeline.clip, "a sign")
    latent = run_ksampler("Flux", patched_model, positive)
    assert torch.equal(latent, run_ksampler("Flux", stock_model, positive))
    assert not torch.equal(latent, run_ksampler("Flux", pipeline.model, positive))


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({"lora_alpha": 8}, 4),
        ({"lora_alpha": 8, "use_rslora": True}, 8 / 2**0.5),
        ({"alpha_pattern": {"to_v": 1}}, 0.5),
    ],
)
def test_alpha_is_read_from_peft_config(lora_directory, config, scale):
    comfy_name, diffusers_name, _ = LAYERS["Qwen-Image"]
    tensors = create_lora(diffusers_name, 64, 64)
    expected = scale * torch.mm(*create_factors(64, 64))
    metadata = {"lora_adapter_metadata": json.dumps({f"transformer.{key}": value for key, value in config.items()})}
    (lora_directory / "adapter_config.json").write_text(json.dumps(config))

    def load_weight_delta(**options):
        return compute_weight_delta(save_and_load(lora_directory, "Qwen-Image", tensors, **options)[0], comfy_name)

    torch.testing.assert_close(load_weight_delta(metadata=metadata), expected)
    torch.testing.assert_close(load_weight_delta(file_name="adapter_model.safetensors"), expected)
    torch.testing.assert_close(load_weight_delta(file_name="other.safetensors"), expected / scale)


FLUX_LORA = create_lora("diffusion_model.double_blocks.0.img_attn.proj", 64, 64)
UP_KEY, DOWN_KEY = FLUX_LORA


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (create_lora(LAYERS["SDXL"][1], 1280, 2048), "has no layer unet.up_blocks.*meant for SDXL"),
        (
            create_lora("lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn2_to_v", 320, 768),
            "meant for SD 1.5",
        ),
        (create_lora(LAYERS["SD3"][1], 1536, 1536), r"\(1536, 1536\), and the model's is \(64, 64\).*meant for SD3 or"),
        (create_lora("diffusion_model.layers.3.attention.to_q", 8, 8), "meant for Z-Image"),
        (FLUX_LORA | create_lora("diffusion_model.double_blocks.9.img_attn.proj", 64, 64), "in 1 of its 2 layers"),
        (create_lora("diffusion_model.double_blocks.0.img_attn.proj", 32, 128), r"\(32, 128\)"),
        (FLUX_LORA | create_lora("lora_te1_text_model_encoder_layers_0_mlp_fc1", 8, 8), "text encoder.*Load LoRA"),
        (FLUX_LORA | {"diffusion_model.img_in.diff": torch.ones(2)}, "more than a standard LoRA"),
        (FLUX_LORA | create_lora("lora_unet_double_blocks_0_img_attn_proj", 64, 64), "two key styles"),
        ({"model.weight": torch.ones(2)}, "contains no standard LoRA"),
        ({UP_KEY: FLUX_LORA[UP_KEY]}, "lacks an up and a down"),
        (FLUX_LORA | {DOWN_KEY: torch.ones(3, 64)}, "of equal rank"),
        (FLUX_LORA | {UP_KEY: torch.zeros(64, 2)}, "all zeros"),
        (FLUX_LORA | {UP_KEY: torch.full((64, 2), torch.nan)}, "NaN or Inf"),
    ],
)
def test_loader_rejects_incompatible_or_invalid_lora(lora_directory, tensors, message):
    with pytest.raises(ValueError, match=f"input.safetensors .*{message}"):
        save_and_load(lora_directory, "Flux", tensors)


def test_loader_rejects_negative_strength_truncated_file_and_missing_file(lora_directory):
    with pytest.raises(ValueError, match="toward offensive text"):
        save_and_load(lora_directory, "Flux", FLUX_LORA, -1)
    (lora_directory / "short.safetensors").write_bytes((lora_directory / "input.safetensors").read_bytes()[:-20])
    for file_name, message in ("short.safetensors", "truncated"), ("../nothing.safetensors", "There is no LoRA"):
        with pytest.raises(ValueError, match=message):
            SafeguardTextLoraLoader.execute(get_small_pipeline("Flux").model, file_name)


def test_loader_accepts_backslashes_and_rejects_unlisted_names(lora_directory, monkeypatch):
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    (lora_directory / "text").mkdir()
    save_file(FLUX_LORA, lora_directory / "text" / "flux.safetensors")
    for lora_name in "text/flux.safetensors", "text\\flux.safetensors":
        assert SafeguardTextLoraLoader.validate_inputs(lora_name) is True
        assert SafeguardTextLoraLoader.execute(get_small_pipeline("Flux").model, lora_name)[0].patches
    assert SafeguardTextLoraLoader.validate_inputs(None) is True
    for lora_name in "text\\missing.safetensors", "../text/flux.safetensors", 5:
        assert "There is no LoRA" in SafeguardTextLoraLoader.validate_inputs(lora_name)


def test_server_reloads_replaced_file(server):
    path = MODELS_DIRECTORY / "loras" / "replaced.safetensors"
    path.parent.mkdir(exist_ok=True)
    graph = graphs.build_baseline_graph(steps=1, model=["lora", 0])
    graph["lora"] = graphs.build_node(
        "SafeguardTextLoraLoader", model=[graphs.MODEL_ID, 0], lora_name=path.name, strength=1
    )
    try:
        save_file(create_lora("transformer.transformer_blocks.2.attn.to_q", 256, 256), path)
        assert json.loads(server.run(graph)["lora"]["text"][0])["layers"] == ["joint_blocks.2.x_block.attn.qkv"]
        path.unlink()
        save_file(FLUX_LORA, path)
        with pytest.raises(GraphError, match=r"does not fit this SD3 model.*meant for Flux"):
            server.run(graph)
    finally:
        path.unlink()
