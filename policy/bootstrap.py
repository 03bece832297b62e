"""Blocks the queue until a policy is in force.

Until the queue is blocked it imports only `host_patches`, so that an error elsewhere cannot leave the server open.
"""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import folder_paths

from . import host_patches

if TYPE_CHECKING:
    from server import PromptServer

    from .enforcer import Enforcer

# Notepad appends .txt without showing it, and a policy that is not found would leave the server unguarded.
_POLICY_FILE_NAMES = ("policy.toml", "policy.toml.txt")
CLOSED_MESSAGE = (
    "This server's safety policy is not in force, so it runs nothing. Its operator finds the cause in the log."
)
_POLL_INTERVAL_SECONDS = 1.0


def get_policy_directory() -> Path:
    """The host keeps its routes out of directories whose names start with two underscores."""
    return Path(folder_paths.get_user_directory(), "__safeguard")


def _find_policy_file() -> Path | None:
    directory = get_policy_directory()
    if not directory.exists():
        return None
    paths = [path for path in directory.iterdir() if path.name.lower() in _POLICY_FILE_NAMES]
    if len(paths) > 1:
        raise ValueError(f"There are several policies, {' and '.join(path.name for path in paths)}. Keep one.")
    return paths[0] if paths else None


def _withhold_items(*_: Any, **__: Any) -> None:
    """Replaces the queue's `get`, and returns as that does after a timeout."""
    time.sleep(_POLL_INTERVAL_SECONDS)


class QueueInterceptor:
    """Rejects every job until `start_enforcing` has succeeded. Without a policy file it patches nothing."""

    def __init__(self, server: "PromptServer | None") -> None:
        self.enforcer: Enforcer | None = None
        self._server = server
        self._closed_reason = "The pack did not finish loading. See the errors at the server's start."
        self._patch_errors: list[Exception] = []
        self._policy_path = None
        try:
            self._policy_path = _find_policy_file() if server else None
            self.has_policy = self._policy_path is not None
        except (OSError, ValueError) as error:
            self.has_policy = True
            self._record_failure(error)
        if self.has_policy:
            self._install_patches()

    def _install_patches(self) -> None:
        """Each step is tried although an earlier one failed. After any failure, the queue stays blocked."""
        for install_patch in self._patch_queue, self._patch_validation, self._add_status_route:
            try:
                install_patch()
            except Exception as error:
                self._patch_errors.append(error)

    def _record_failure(self, error: Exception) -> None:
        self._closed_reason = f"The policy in {get_policy_directory()} cannot be used. {error}"
        is_expected = isinstance(error, OSError | ValueError)
        logging.error("Safeguard rejects all prompts. %s", self._closed_reason, exc_info=not is_expected)

    def _find_closed_reason(self) -> str:
        """Return why no job can be guarded at the moment, or "" if jobs can."""
        if not self.enforcer:
            return self._closed_reason
        try:
            self.enforcer.require_ready()
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return ""

    def _admit_item(self, put: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if not self.enforcer:
            raise RuntimeError(CLOSED_MESSAGE)
        self.enforcer.admit_item(*args, **kwargs)
        put(*args, **kwargs)

    def _patch_queue(self) -> None:
        """If it raises SystemExit, the host does not start. It would log any Exception and run without the pack."""
        try:
            host_patches.wrap_function(self._server, "PromptQueue.put", self._admit_item)
        except Exception as put_error:
            try:
                host_patches.wrap_function(self._server, "PromptQueue.get", _withhold_items)
            except Exception as get_error:
                raise SystemExit(
                    "Safeguard stops ComfyUI, because it has a policy and can patch neither execution.PromptQueue.put "
                    f"({put_error}) nor execution.PromptQueue.get ({get_error}). Update Safeguard."
                ) from get_error
            raise

    async def _validate_prompt(self, validate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Both prompt routes call it, after node replacement and other packs' handlers."""
        reason = self._find_closed_reason()
        if self.enforcer and not reason:
            arguments = dict(zip(("prompt_id", "prompt"), args, strict=False)) | kwargs
            self.enforcer.restore_submitted_graph(arguments["prompt"])
            validation = await validate(*args, **kwargs)
            try:
                if not validation[0]:
                    return validation
                return await self.enforcer.validate_prompt(arguments["prompt_id"], arguments["prompt"], validation)
            except Exception as error:
                logging.exception("Safeguard could not apply its policy.")
                reason = repr(error)
        logging.error("Safeguard rejects the prompt: %s", reason)
        return host_patches.build_validation_error("safeguard_closed", CLOSED_MESSAGE)

    def _patch_validation(self) -> None:
        host_patches.wrap_function(self._server, "validate_prompt", self._validate_prompt)

    def _add_status_route(self) -> None:
        from aiohttp import web

        async def get_status(_: web.Request) -> web.Response:
            if self._find_closed_reason() or not self.enforcer:
                return web.json_response({"enforcing": False, "error": CLOSED_MESSAGE}, status=503)
            guard_names = self.enforcer.policy.guard_names
            return web.json_response({"enforcing": True, "policy": self.enforcer.digest, "guards": guard_names})

        if self._server:
            self._server.routes.get("/safeguard/status")(get_status)

    def start_enforcing(self) -> None:
        """Load the policy and unblock the queue. Call it last, when the rest of the pack has loaded."""
        if not self._policy_path:
            return
        try:
            host_patches.check_targets(self._server)
            if self._patch_errors:
                raise RuntimeError(f"Patching ComfyUI failed: {self._patch_errors}") from self._patch_errors[0]
            from .enforcer import Enforcer
            from .hooks.installer import install_hooks

            enforcer = Enforcer(self._policy_path)
            install_hooks(self._server, enforcer)
            self.enforcer = enforcer
            guard_names = ", ".join(enforcer.policy.guard_names) or "no guard"
            logging.info("Safeguard enforces %s: %s.", self._policy_path, guard_names)
        except Exception as error:
            self._record_failure(error)
