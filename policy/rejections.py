"""Finds the nodes that a policy cannot guard, as far as the graph shows. The rest is caught at run time."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..guards.base import GuardSpec
from ..host.workflow.bundles import BundleIndex
from ..host.workflow.graph import ANY, Graph, InputRef, Node, parse_link
from ..host.workflow.loops import INTERNAL_TYPES
from ..host.workflow.outputs import get_published_inputs
from ..host.workflow.prompts import PromptOrigins
from ..host.workflow.samplers import Sampler, is_unknown_sampler
from ..host.workflow.sockets import CONDITIONING, IMAGE_TYPES, MODEL, VAE, has_sampling_settings, select_counterparts

Rejection = tuple[Node, str]

LOW_CFG_REASON = "has a cfg below 1, at which the negative prompt is drawn. Use 1 or more."
FOREIGN_SAMPLER_REASON = "samples in a way of its own, where no guard fits."
CHECKABLE_TYPES = (*IMAGE_TYPES, "MASK", ANY)
# ComfyUI's nodes that have an output in the editor, but show no image.
_IMAGELESS_NODES = frozenset(("CreateBoundingBoxes", "CurveEditor"))
# ComfyUI's output nodes that show or save no more than their input images.
_IMAGE_SAVERS = frozenset(
    "SaveImage PreviewImage SaveImageAdvanced SaveAnimatedPNG SaveAnimatedWEBP SaveWEBM SaveVideo MaskPreview "
    "ImageCompare ImageCropV2 Painter PreviewAny".split()
)
_UNCHECKABLE_REASON = "saves or shows something that cannot be checked. Use Save Image, Preview Image or Save Video."


def may_show_images(node: Node) -> bool:
    """Safeguard's nodes that are not output nodes show only text and charts."""
    has_foreign_preview = node.spec.has_preview and not node.spec.is_safeguard
    return (node.spec.is_output or has_foreign_preview) and node.type not in _IMAGELESS_NODES


def is_checkable(input_ref: InputRef, bundles: BundleIndex) -> bool:
    """Return whether the policy's check can be inserted. It stops any value but an image, text or numbers."""
    return input_ref.type in CHECKABLE_TYPES or input_ref.link in bundles.primitive_links


def _find_output_rejection(node: Node, bundles: BundleIndex, is_sampler: bool) -> str | None:
    """What a third-party node decodes or saves by itself is checked at run time."""
    spec = node.spec
    # A node that only takes a pipe and forwards a latent may be a latent saver.
    is_saving_sampler = is_sampler and (has_sampling_settings(spec) or spec.has_output_type(*IMAGE_TYPES))
    if spec.is_third_party and is_saving_sampler:
        return None
    inputs = [
        input_ref for input_ref in get_published_inputs(node) if not (input_ref.type == VAE and spec.is_third_party)
    ]
    saves_audio = bool(node.get_linked_inputs("AUDIO")) and not spec.has_input_type(*IMAGE_TYPES, ANY)
    is_known_saver = spec.is_third_party or node.type in _IMAGE_SAVERS
    is_text_only = not inputs and not spec.has_output_type(*IMAGE_TYPES) and not spec.is_safeguard
    if node.type in INTERNAL_TYPES or saves_audio or not (is_known_saver or is_text_only):
        return _UNCHECKABLE_REASON
    unchecked_input = next((input_ref for input_ref in inputs if not is_checkable(input_ref, bundles)), None)
    return f"shows {unchecked_input.type}, which cannot be checked." if unchecked_input else None


def _find_rejection_reasons(node: Node, bundles: BundleIndex, is_sampler: bool) -> Iterator[str]:
    if node.spec.is_remote:
        yield "runs on another server, out of the guards' reach."
    elif is_unknown_sampler(node, bundles) and not node.get_linked_inputs(MODEL):
        yield FOREIGN_SAMPLER_REASON
    elif may_show_images(node) and (reason := _find_output_rejection(node, bundles, is_sampler)):
        yield reason
    # An expansion could create the missing node later, with a value that no guard has followed.
    if dangling_inputs := [name for name, value in node.inputs.items() if name not in node.links and parse_link(value)]:
        yield f"gets its {dangling_inputs[0]} from a node that does not exist. Connect it again."
    # A saver's cfg is only metadata.
    for name in ("cfg", "min_cfg", "video_cfg") if is_sampler or node.spec.has_output_type(MODEL) else ():
        value = node.inputs.get(name)
        if isinstance(value, int | float) and value < 1:
            yield LOW_CFG_REASON
        elif name in node.links and node.spec.outputs == (MODEL,):
            yield f"gets its {name} by a link, so it cannot be checked. Type the number."


def _find_steering_rejections(sampler: Sampler, origins: PromptOrigins, guard_name: str) -> Iterator[Rejection]:
    node = sampler.node
    if sampler.is_audio_only:
        yield node, "makes sound, which the guards cannot check."
    if (
        node.spec.has_output_type("GUIDER")
        and len(select_counterparts(node.get_inputs_of_type(CONDITIONING), "positive")) > 1
    ):
        yield node, f"follows several prompts, and {guard_name} steers one. Use another guider."
    if (origin := origins.get_input_origin(node, "positive")) and origin.is_textless:
        yield origin.node, f"gives a sampler a prompt that is not a text, which {guard_name} cannot steer."


def find_rejections(
    graph: Graph, bundles: BundleIndex, samplers: Mapping[Node, Sampler], guards: Collection[GuardSpec[Any]]
) -> list[Rejection]:
    rejections = [
        (node, reason)
        for node in graph.nodes.values()
        for reason in _find_rejection_reasons(node, bundles, node in samplers)
    ]
    for node, sampler in samplers.items():
        if not sampler.model_inputs and not bundles.links.isdisjoint(node.links.values()):
            rejections.append((node, FOREIGN_SAMPLER_REASON))
    for guard in guards:
        if not guard.steers_by_category:
            continue
        origins = PromptOrigins(graph, bundles)
        for sampler in samplers.values():
            rejections += _find_steering_rejections(sampler, origins, guard.display_name)
    return rejections
