"""Closes two side channels of a graph's image checks: the saved file's metadata, and the sampler's live previews."""

import copy
from dataclasses import dataclass
from typing import Any

from comfy_execution.progress import get_progress_state

from ..guards import registry
from ..guards.base import ImageGuard, Stage
from ..guards.results import REPORT, Finding
from ..host.workflow.graph import Prompt
from ..host.workflow.signatures import Signatures

MAX_STORED_RESULT_COUNT = 10_000


@dataclass(frozen=True)
class _FlaggedResult:
    texts: frozenset[str]
    guard: ImageGuard


class _RequestedPrompt(dict[str, Any]):
    """A graph that refers to its request's workflow. The host passes that only to the nodes that it executes."""

    extra_pnginfo: Any = None


# By the signature of the node that was executing. The host may take that node from its cache, and run a new saver.
_flagged_results: dict[str, _FlaggedResult] = {}


def prepare_request(request: dict[str, Any]) -> dict[str, Any]:
    """An on-prompt handler, which disables the live previews of a graph whose image check may hide something."""
    prompt = request.get("prompt")
    if not isinstance(prompt, dict):
        return request
    check_types = [node_id for guard in registry.get_specs(Stage.IMAGE) for node_id in guard.node_ids]
    for entry in prompt.values():
        if not isinstance(entry, dict) or entry.get("class_type") not in check_types:
            continue
        entry.pop("is_changed", None)  # From /history. With it, the host would not call `begin_job`.
        inputs = entry.get("inputs", {})
        extra_data = request.setdefault("extra_data", {})
        if inputs.get("action") != REPORT and inputs.get("live_previews") is not True:
            extra_data["preview_method"] = "none"
        if request["prompt"] is prompt:
            requested_prompt = _RequestedPrompt(prompt)
            requested_prompt.extra_pnginfo = extra_data.get("extra_pnginfo")
            request["prompt"] = requested_prompt
    return request


def _get_embedded_prompt() -> Prompt:
    """Return the copy of the running graph that the nodes get from now on as their hidden `prompt`."""
    graph = get_progress_state().dynprompt
    if "get_original_prompt" not in vars(graph):
        embedded_prompt = copy.deepcopy(dict(graph.get_original_prompt()))
        graph.get_original_prompt = lambda: embedded_prompt
    return graph.get_original_prompt()


def _scrub_running_job(result: _FlaggedResult, extra_pnginfo: Any = None) -> None:
    # Imported on first use: the word lists and transformers' models would slow ComfyUI's start.
    from ..models.text_check import metadata_scrubbing

    scrub_text = result.guard.create_scrubber(result.texts)
    metadata_scrubbing.scrub_prompt(_get_embedded_prompt(), scrub_text)
    extra_pnginfo = extra_pnginfo or getattr(get_progress_state().dynprompt.original_prompt, "extra_pnginfo", None)
    if isinstance(extra_pnginfo, dict):
        metadata_scrubbing.scrub_workflow(extra_pnginfo, scrub_text)


def scrub_metadata(node_id: str, guard: ImageGuard, findings: list[list[Finding]], extra_pnginfo: Any) -> None:
    """Remove the text of `findings` from the metadata that this job's savers get. `node_id` is executing."""
    texts = {finding["text"] for image_findings in findings for finding in image_findings if "text" in finding}
    if not texts or guard.action == REPORT:
        return
    graph = get_progress_state().dynprompt
    signature = Signatures(graph)[graph.get_real_node_id(node_id)]
    if earlier_result := _flagged_results.pop(signature, None):
        texts |= earlier_result.texts
    result = _FlaggedResult(frozenset(texts), guard)
    _flagged_results[signature] = result
    if len(_flagged_results) > MAX_STORED_RESULT_COUNT:
        del _flagged_results[next(iter(_flagged_results))]
    _scrub_running_job(result, extra_pnginfo)


def begin_job(is_vae_check: bool) -> None:
    """Call it from a check's `fingerprint_inputs`, which the host calls before it executes any node."""
    graph = get_progress_state().dynprompt
    if is_vae_check:
        _get_embedded_prompt()  # The sampler gets its hidden inputs before it decodes.
    if _flagged_results and not getattr(graph, "safeguard_has_begun", False):
        graph.safeguard_has_begun = True
        signatures = Signatures(graph)
        for node_id in graph.all_node_ids():
            if result := _flagged_results.get(signatures[node_id]):
                _scrub_running_job(result)
