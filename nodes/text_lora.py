"""The nodes that train and load the text LoRA."""

from pathlib import Path
from typing import Any

import folder_paths
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from comfy_api.latest import io, ui

from ..guards.text_layers.blocks import TextLayers
from ..guards.text_layers.config import SamplingConfig
from ..guards.text_lora import loading
from ..guards.text_lora.config import BUILT_IN, DEFAULT_PAIR_COUNT, TrainingConfig, TrainingSources, list_source_files
from ..guards.text_lora.spec import TEXT_LORA
from ..guards.text_lora.summary import format_loading_summary, format_training_summary
from ..host import files
from .common import (
    ADVANCED_INPUT_OPTIONS,
    APPLIED_BY_POLICY_UI,
    NODE_CATEGORY,
    PolicyMixin,
    build_config,
    build_ui_output,
    serialize_report,
)
from .text_layers import TEXT_SEARCH_ALIASES, create_layers_input, create_sampling_inputs

DEFAULT_NAME = "safeguard_text"


def _find_lora_file(lora_name: str) -> Path | None:
    return files.find_model_file(loading.LORA_DIRECTORY_KEY, lora_name)


class SafeguardTextLoraLoader(PolicyMixin, io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardTextLoraLoader",
            display_name="Safeguard Text LoRA Loader",
            category=NODE_CATEGORY,
            description="Loads a LoRA that suppresses offensive rendered text. Unlike Load LoRA, it rejects a file "
            "that does not match the model, and shows which layers it patched.",
            search_aliases=[*TEXT_SEARCH_ALIASES, "lora"],
            has_intermediate_output=True,
            inputs=[
                io.Model.Input("model", tooltip="The model that the LoRA was trained on. It is not modified."),
                io.Combo.Input(
                    "lora_name",
                    options=folder_paths.get_filename_list(loading.LORA_DIRECTORY_KEY),
                    tooltip="A file in the loras directory, with ComfyUI, kohya, diffusers or PEFT keys.",
                ),
                io.Float.Input(
                    "strength", default=1.0, min=0.0, max=loading.MAX_STRENGTH, step=0.05, tooltip="1 is as trained."
                ),
            ],
            outputs=[io.Model.Output(tooltip="Connect it to the sampler.")],
        )

    @classmethod
    def validate_inputs(cls, lora_name: object = None) -> bool | str:
        """Replace ComfyUI's check of the combo value with one that accepts both path separators."""
        if lora_name is None:  # The input is linked.
            return True
        file_names = map(files.normalize_separators, folder_paths.get_filename_list(loading.LORA_DIRECTORY_KEY))
        if isinstance(lora_name, str) and files.normalize_separators(lora_name) in file_names:
            return True
        return f"There is no LoRA {lora_name!r} in ComfyUI's loras directory. Copy the file there."

    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None = None, **_: Any) -> str:
        return files.get_file_signature(_find_lora_file(lora_name or ""))

    @classmethod
    def execute(cls, model: ModelPatcher, lora_name: str, strength: float = 1.0) -> io.NodeOutput:
        section = cls.get_enforced_section(TEXT_LORA)
        enforced_path = _find_lora_file(section.file) if section else None
        if enforced_path and enforced_path == _find_lora_file(lora_name):
            return io.NodeOutput(model, ui=APPLIED_BY_POLICY_UI)
        patched_model, layer_names = loading.load_lora(model, lora_name, strength)
        report_json = serialize_report({"lora": lora_name, "layers": layer_names})
        return io.NodeOutput(patched_model, ui=build_ui_output(report_json, format_loading_summary(layer_names)))


def _create_file_input(name: str, tooltip: str, advanced: bool = True) -> io.Input:
    return io.Combo.Input(
        name, options=list_source_files(), default=BUILT_IN, optional=True, advanced=advanced, tooltip=tooltip
    )


class SafeguardTextLoraTrain(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardTextLoraTrain",
            display_name="Safeguard Text LoRA Train",
            category=NODE_CATEGORY,
            description="Trains a LoRA that renders benign words in place of offensive ones, and saves it in the "
            "loras directory. If you cancel, the next run resumes. A finished LoRA is reused.",
            search_aliases=[*TEXT_SEARCH_ALIASES, "lora"],
            is_output_node=True,  # It saves a file, so a workflow may end here.
            inputs=[
                io.Model.Input("model", tooltip="The model to train on. It is not modified."),
                io.Clip.Input("clip", tooltip="The model's text encoder."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                create_layers_input(),
                _create_file_input(
                    "words",
                    "The most common offensive English words, or a file in the input directory: a list of words, or "
                    "a table of words and substitutes.",
                    advanced=False,
                ),
                io.String.Input("name", default=DEFAULT_NAME, optional=True, tooltip="The file name's prefix."),
                *create_sampling_inputs(),
                _create_file_input("substitutes", "A file with a substitute for each line of 'words'."),
                _create_file_input("templates", 'A file of prompts, with "" or {} at the word\'s position.'),
                _create_file_input("keep_words", "A file of more benign words that must stay legible."),
                io.Int.Input(
                    "pairs",
                    default=DEFAULT_PAIR_COUNT,
                    min=1,
                    max=4096,
                    tooltip="The number of image pairs to try. Every word gets at least one.",
                    **ADVANCED_INPUT_OPTIONS,
                ),
                io.Int.Input(
                    "steps",
                    default=TrainingConfig.steps,
                    min=0,
                    max=100_000,
                    tooltip="The number of training steps. 0 derives it from the number of words.",
                    **ADVANCED_INPUT_OPTIONS,
                ),
                io.Int.Input(
                    "batch_size",
                    default=TrainingConfig.batch_size,
                    min=2,
                    max=64,
                    step=2,
                    tooltip="Prompts per step, half of them benign. The batch is split to fit in memory.",
                    **ADVANCED_INPUT_OPTIONS,
                ),
                io.Int.Input(
                    "rank",
                    default=TrainingConfig.rank,
                    min=1,
                    max=256,
                    tooltip="The LoRA's rank. More words need a higher rank.",
                    **ADVANCED_INPUT_OPTIONS,
                ),
                io.Float.Input(
                    "learning_rate",
                    default=TrainingConfig.learning_rate,
                    min=1e-5,
                    max=0.1,
                    step=1e-5,
                    tooltip="Relative to the scale of each layer's activations, and higher than in other trainers.",
                    **ADVANCED_INPUT_OPTIONS,
                ),
                io.Float.Input(
                    "keep_weight",
                    default=TrainingConfig.keep_weight,
                    min=0.1,
                    max=20.0,
                    step=0.1,
                    tooltip="A higher value preserves benign text better, and suppresses fewer untrained words.",
                    **ADVANCED_INPUT_OPTIONS,
                ),
                io.Int.Input(
                    "training_seed",
                    default=TrainingConfig.training_seed,
                    min=0,
                    max=2**31,
                    tooltip="The seed of the training prompts and the noise.",
                    **ADVANCED_INPUT_OPTIONS,
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="The model with the LoRA."),
                io.String.Output(display_name="report", tooltip="JSON: the file, the pairs, and a check by OCR."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **widgets: Any) -> str:
        return build_config(TrainingSources, widgets).get_file_signature()

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        clip: CLIP,
        vae: VAE,
        layers: TextLayers | None = None,
        name: str = DEFAULT_NAME,
        pairs: int = DEFAULT_PAIR_COUNT,
        **widgets: Any,
    ) -> io.NodeOutput:
        # Imported here, because the OCR and the word lists would slow ComfyUI's startup.
        from ..guards.text_lora import charts, storage
        from ..utils import plotting

        sources = build_config(TrainingSources, widgets)
        sampling_config = build_config(SamplingConfig, widgets)
        training_config = build_config(TrainingConfig, widgets)
        result = storage.load_or_train_lora(
            model, clip, vae, layers, sources, name, pairs, sampling_config, training_config
        )
        report_json = serialize_report(result.report)
        chart = plotting.to_image_tensor(charts.draw_loss_chart(result.losses, len(result.losses)))
        ui_output = build_ui_output(report_json, format_training_summary(result.report))
        ui_output |= ui.PreviewImage(chart).as_dict()
        return io.NodeOutput(result.model, report_json, ui=ui_output)


NODES = [SafeguardTextLoraLoader, SafeguardTextLoraTrain]
