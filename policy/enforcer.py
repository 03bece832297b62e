"""Holds a loaded policy with all its state, and accepts or rejects whole graphs."""

import asyncio
import hashlib
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import folder_paths
from comfy_execution.progress import get_progress_state

from ..host.workflow.graph import Node, Prompt
from . import rewriter
from .decision_log import DecisionLog
from .execution_state import ExecutionState, RunningNode
from .guard_set import GuardSet
from .host_patches import build_validation_error
from .rewriter import RewriteResult
from .schema import parse_policy

REJECTION_PREFIX = "This server's safety policy does not allow this workflow"


class Violation(NamedTuple):
    """A node that the policy cannot guard."""

    node_id: str | None
    node_type: str
    reason: str


def _require_private_path(path: Path) -> None:
    resolved_path = path.resolve()
    user_directory = Path(folder_paths.get_user_directory()).resolve()
    served_directories = (
        Path(folder_paths.get_directory_by_type(directory_type)).resolve()
        for directory_type in ("input", "output", "temp")
    )
    is_user_data = resolved_path.is_relative_to(user_directory)
    is_user_data = is_user_data and not resolved_path.relative_to(user_directory).parts[0].startswith("__")
    if is_user_data or any(map(resolved_path.is_relative_to, served_directories)):
        raise ValueError(
            f"{resolved_path} can be reached over HTTP. Keep it out of the input, output and temp directories, and "
            "out of the users' data."
        )


def format_rejection(reasons: dict[Node, str]) -> str:
    sentences = (f"{node.type} (#{node.id}) {reason}" for node, reason in reasons.items())
    return f"{REJECTION_PREFIX}: {' '.join(sentences)}"


def _serialize_violations(violations: Iterable[Violation]) -> list[dict[str, Any]]:
    return [{"node": node_id, "type": node_type, "why": reason} for node_id, node_type, reason in violations]


def _list_violations(reasons: dict[Node, str]) -> list[Violation]:
    return [Violation(node.id, node.type, reason) for node, reason in reasons.items()]


class Enforcer:
    def __init__(self, policy_path: Path) -> None:
        content = policy_path.read_bytes()
        self.policy = parse_policy(content)
        self.digest = hashlib.sha256(content).hexdigest()
        self.allowed_types = frozenset(self.policy.allow_nodes)
        self.log = DecisionLog(policy_path.parent / self.policy.log.file)
        self.execution = ExecutionState()
        for path in policy_path, self.log.path:
            _require_private_path(path)
        # On a thread that ends: torch's workers for this thread would stay, and slow all later work on the CPU.
        with ThreadPoolExecutor(1) as executor:
            self.guards = executor.submit(GuardSet, self.policy, self.log).result()
        self._validated_prompt: Prompt | None = None
        # By the host's progress state, which is new for each job.
        self._logged_waivers: WeakKeyDictionary[Any, set[Violation]] = WeakKeyDictionary()
        self.log.write_event("started", policy=self.digest, guards=self.policy.guard_names)

    def require_ready(self) -> None:
        """Raise OSError if no job can be guarded at the moment."""
        self.log.require_writable()
        for path in self.guards.required_files:
            if not path.exists():
                raise FileNotFoundError(f"{path} is missing. Restore it.")

    def _write_waivers(self, violations: list[Violation], prompt_id: str) -> None:
        self.log.write_event("waived", prompt_id=prompt_id, nodes=_serialize_violations(violations))
        for node_id, node_type, reason in violations:
            logging.warning("Safeguard lets %s (#%s) run, although it %s", node_type, node_id, reason)

    def log_waiver(self, violation: Violation) -> None:
        """Record, once for each job, that `allow_nodes` lets a node run unguarded."""
        logged_violations = self._logged_waivers.setdefault(get_progress_state(), set())
        if violation not in logged_violations:
            logged_violations.add(violation)
            self._write_waivers([violation], get_progress_state().prompt_id)

    def reject_node(self, reason: str, node: RunningNode | None = None) -> None:
        """Fail the job because of `node`, by default the executing one, unless `allow_nodes` names its type."""
        node = node or self.execution.get_running_node()
        violation = Violation(node.id, node.type, reason)
        if node.type in self.allowed_types:
            self.log_waiver(violation)
            return
        prompt_id = get_progress_state().prompt_id
        self.log.write_event("refused", prompt_id=prompt_id, nodes=_serialize_violations([violation]))
        raise ValueError(f"{REJECTION_PREFIX}: {node.type} {reason}")

    @staticmethod
    def restore_submitted_graph(prompt: Any) -> None:
        """Call it before the host's validation, which does not know the nodes of every release's policy."""
        rewriter.remove_policy_nodes(prompt)

    def rewrite_graph(self, prompt_id: str, prompt: Prompt, **scope: Any) -> RewriteResult:
        """`scope` holds the keyword arguments of `rewriter.rewrite_graph`."""
        result = rewriter.rewrite_graph(prompt, self.policy, **scope)
        if result.rejected_nodes:
            records = _serialize_violations(_list_violations(result.rejected_nodes))
            self.log.write_event("refused", prompt_id=prompt_id, nodes=records)
        elif result.waived_nodes:
            self._write_waivers(_list_violations(result.waived_nodes), prompt_id)
        return result

    def _log_queued(self, prompt_id: str, result: RewriteResult) -> None:
        fields: dict[str, Any] = {"samplers": result.sampler_count, "outputs": result.output_count}
        if self.policy.log.prompts:
            fields["texts"] = result.typed_prompts
        self.log.write_event("queued", prompt_id=prompt_id, **fields)

    async def validate_prompt(self, prompt_id: str, prompt: Prompt, validation: Any) -> Any:
        """Return `validation`, the host's result for a valid graph, or a rejection in the same form."""
        try:
            result = await asyncio.to_thread(self.rewrite_graph, prompt_id, prompt, output_ids=validation[2])
        except ValueError as error:  # in a part of the graph that the host does not validate
            self.log.write_event("refused", prompt_id=prompt_id, nodes=[], why=str(error))
            return build_validation_error("safeguard_refused", f"{REJECTION_PREFIX}: {error}")
        if result.rejected_nodes:
            return build_validation_error("safeguard_refused", format_rejection(result.rejected_nodes))
        self._log_queued(prompt_id, result)  # here, so that a failure becomes a rejection
        self._validated_prompt = prompt
        return validation

    def admit_item(self, item: Any) -> None:
        """Every queue item passes here, also from packs that skip the host's validation."""
        _, prompt_id, prompt, extra_data, output_ids, *_ = item
        if self._validated_prompt is not prompt:
            result = self.rewrite_graph(prompt_id, prompt, output_ids=output_ids)
            if result.rejected_nodes:
                raise ValueError(format_rejection(result.rejected_nodes))
            self._log_queued(prompt_id, result)
        self._validated_prompt = None
        extra_data["preview_method"] = "none"
