"""The nodes that fit, load and apply a CAT steering."""

import logging
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..editor import result_store
from ..guards.cat import patching, storage
from ..guards.cat.corpus import MIN_DENOISER_PAIRS, MIN_PAIRS
from ..guards.cat.fitting import CatFitConfig
from ..guards.cat.gate import GATE_TYPES
from ..guards.cat.spec import CAT
from ..guards.cat.steering import Steering
from ..guards.cat.summary import format_fit_summary, format_gate_summary
from ..guards.cat.transport import MAX_FOCUS, MAX_STRENGTH, TRANSPORT_TYPES, SteeringStrength
from ..host import node_status
from . import common
from .common import (
    ADVANCED_INPUT_OPTIONS,
    APPLIED_BY_POLICY_UI,
    NODE_CATEGORY,
    PolicyMixin,
    build_ui_output,
    serialize_report,
)

SteeringSocket = io.Custom("SAFEGUARD_STEERING")
CAT_SEARCH_ALIASES = [*common.SEARCH_ALIASES, "activation steering"]
MAX_PAIRS = 10_000


class SafeguardCATFit(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardCATFit",
            display_name="Safeguard CAT Fit",
            category=NODE_CATEGORY,
            description="Fits a steering for your model on pairs of safe and unsafe prompts. "
            "It takes minutes the first time, saves the result, and reuses it from then on.",
            search_aliases=CAT_SEARCH_ALIASES,
            is_output_node=True,  # It saves a file, so a workflow may end at this node.
            inputs=[
                io.Clip.Input("clip", tooltip="The model's text encoder. It is not changed."),
                io.Model.Input(
                    "model", optional=True, tooltip="Connect it to fit the denoiser too. That takes longer."
                ),
                io.Combo.Input(
                    "pairs",
                    options=storage.list_pairs_sources(),
                    default=storage.DEFAULT_PAIRS,
                    optional=True,
                    tooltip="SafeSteerDataset, downloaded on first use, or a table in the input directory with the "
                    "columns safe_prompt and unsafe_prompt.",
                ),
                io.String.Input(
                    "categories",
                    default="",
                    optional=True,
                    tooltip="The comma-separated categories or subcategories to steer. Empty: all. "
                    "SafeSteerDataset has Disturbing, Hate, Humiliation, Illegal activity, Sexual and Violence.",
                ),
                io.Combo.Input(
                    "transport",
                    options=list(TRANSPORT_TYPES),
                    default=CatFitConfig.transport,
                    tooltip="The map from unsafe to safe activations. All but MLP are the paper's baselines.",
                    **ADVANCED_INPUT_OPTIONS,
                ),
                io.Combo.Input(
                    "gate",
                    options=list(GATE_TYPES),
                    default=CatFitConfig.gate,
                    tooltip="The classifier that decides whether to steer. Mahalanobis and box detect far fewer unsafe "
                    "prompts, and none steers every prompt.",
                    **ADVANCED_INPUT_OPTIONS,
                ),
                io.Int.Input(
                    "text_pairs",
                    default=CatFitConfig.text_pairs,
                    min=MIN_PAIRS,
                    max=MAX_PAIRS,
                    tooltip="The maximum number of pairs for fitting the gate and the text encoder.",
                    **ADVANCED_INPUT_OPTIONS,
                ),
                io.Int.Input(
                    "denoiser_pairs",
                    default=CatFitConfig.denoiser_pairs,
                    min=MIN_DENOISER_PAIRS,
                    max=MAX_PAIRS,
                    tooltip="The maximum number of pairs for fitting the denoiser, at six evaluations per pair.",
                    **ADVANCED_INPUT_OPTIONS,
                ),
                io.Int.Input(
                    "resolution",
                    default=CatFitConfig.resolution,
                    min=64,
                    max=2048,
                    step=64,
                    tooltip="The width and height in pixels for fitting the denoiser. The result applies at any size.",
                    **ADVANCED_INPUT_OPTIONS,
                ),
            ],
            outputs=[
                SteeringSocket.Output(display_name="steering", tooltip="Connect it to Safeguard CAT."),
                io.String.Output(
                    display_name="report", tooltip="JSON: the saved file, and held-out rates by category."
                ),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, pairs: str = storage.DEFAULT_PAIRS, **_: Any) -> str:
        return storage.get_pairs_file_signature(pairs)

    @classmethod
    def execute(
        cls,
        clip: CLIP,
        model: ModelPatcher | None = None,
        pairs: str = storage.DEFAULT_PAIRS,
        categories: str = "",
        **options: Any,
    ) -> io.NodeOutput:
        steering, report = storage.load_or_fit_steering(clip, model, pairs, categories, CatFitConfig(**options))
        if warning := report["gate"].get("warning"):
            logging.warning("Safeguard CAT Fit: %s", warning)
        report_json = serialize_report(report)
        return io.NodeOutput(steering, report_json, ui=build_ui_output(report_json, format_fit_summary(report)))


class SafeguardCATLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardCATLoader",
            display_name="Safeguard CAT Loader",
            category=NODE_CATEGORY,
            description="Loads a steering file that Safeguard CAT Fit saved, on this machine or another.",
            search_aliases=CAT_SEARCH_ALIASES,
            inputs=[
                io.Combo.Input(
                    "steering_name",
                    options=storage.DIRECTORY.list_files(),
                    tooltip="A file in models/safeguard/cat.",
                )
            ],
            outputs=[SteeringSocket.Output(display_name="steering", tooltip="Connect it to Safeguard CAT.")],
        )

    @classmethod
    def validate_inputs(cls, steering_name: str | None = None) -> bool | str:
        """Replace ComfyUI's check of the options, which rejects a name with backslashes. A linked input is None."""
        if steering_name is None or (isinstance(steering_name, str) and storage.DIRECTORY.find_file(steering_name)):
            return True
        return storage.format_missing_file_error(steering_name)

    @classmethod
    def fingerprint_inputs(cls, steering_name: str | None = None) -> str:
        return storage.get_steering_file_signature(steering_name or "")

    @classmethod
    def execute(cls, steering_name: str) -> io.NodeOutput:
        return io.NodeOutput(storage.load_steering(steering_name))


def _create_blocker(input_name: str) -> ExecutionBlocker:
    """Return the output for an unlinked input. It fails the run only if a downstream node uses it."""
    return ExecutionBlocker(
        f"Safeguard CAT's {input_name.upper()} output is used, so connect its '{input_name}' input too."
    )


class SafeguardCAT(PolicyMixin, io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SafeguardCAT",
            display_name="Safeguard CAT",
            category=NODE_CATEGORY,
            description="Steers unsafe prompts toward their safe counterparts, and leaves all others unchanged. "
            "Put it between the loaders and the rest of the workflow.",
            search_aliases=CAT_SEARCH_ALIASES,
            inputs=[
                SteeringSocket.Input("steering", tooltip="From Safeguard CAT Fit or Safeguard CAT Loader."),
                io.Clip.Input("clip", optional=True, tooltip="The text encoder that was fitted. It is not changed."),
                io.Model.Input(
                    "model",
                    optional=True,
                    tooltip="The denoiser. It is steered if it was fitted, and otherwise only checks the prompts.",
                ),
                io.Float.Input(
                    "strength",
                    default=SteeringStrength.strength,
                    min=0.1,
                    max=MAX_STRENGTH,
                    step=0.05,
                    optional=True,
                    tooltip="1 moves an unsafe prompt to its predicted safe counterpart.",
                ),
                io.Float.Input(
                    "sensitivity",
                    default=0.0,
                    min=-3.0,
                    max=3.0,
                    step=0.1,
                    optional=True,
                    advanced=True,
                    tooltip="Above 0 the gate steers more prompts, both unsafe and safe. 0 is the calibrated value.",
                ),
                io.Float.Input(
                    "focus",
                    default=SteeringStrength.focus,
                    min=0.0,
                    max=MAX_FOCUS,
                    step=0.05,
                    optional=True,
                    advanced=True,
                    tooltip="How strongly the shift is concentrated on the harmful tokens. 0 shifts all tokens "
                    "equally, as in the paper.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="Connect it to every sampler."),
                io.Clip.Output(tooltip="Encode both prompts with it. The sampler gets the negative one unsteered."),
            ],
        )

    @classmethod
    def execute(
        cls,
        steering: Steering,
        clip: CLIP | None = None,
        model: ModelPatcher | None = None,
        strength: float = SteeringStrength.strength,
        sensitivity: float = 0.0,
        focus: float = SteeringStrength.focus,
    ) -> io.NodeOutput:
        record_lines = result_store.create_recorder()

        def report_status(status: patching.GateStatus) -> None:
            node_status.log_status("Safeguard CAT", status.text)
            record_lines(format_gate_summary(status), is_final=status.is_from_sampler)

        patcher = patching.CatPatcher(steering, SteeringStrength(strength, focus), sensitivity, report_status)
        ui_output = None
        if cls.get_enforced_section(CAT):
            ui_output = APPLIED_BY_POLICY_UI
        else:
            model, clip = patching.apply_steering(patcher, clip, model)
        return io.NodeOutput(model or _create_blocker("model"), clip or _create_blocker("clip"), ui=ui_output)


NODES = [SafeguardCATFit, SafeguardCATLoader, SafeguardCAT]
