"""The start-up check of the host functions that the policy patches."""

import functools
import sys
from types import SimpleNamespace

import pytest

from safeguard.dev.demo.graphs import SAVE_ID
from safeguard.policy import bootstrap, host_patches
from safeguard.policy.host_patches import Signature, Target

from support.policy_server import build_demo_graph, run_before_pack, start_policy_server, submit_job

CHANGED_HOST = """
import asyncio

import comfy.samplers
import execution
from aiohttp import web
from server import PromptServer

queue_class, validate_prompt = execution.PromptQueue, execution.validate_prompt
queue_class.enqueue = queue_class.put
del queue_class.put
del execution.get_output_from_returns
PromptServer.send_sync = lambda self, sid, event, data=None: None


async def validate_with_user(prompt_id, prompt, partial_execution_list, user=None):
    return await validate_prompt(prompt_id, prompt, partial_execution_list)


execution.validate_prompt = validate_with_user
sample = comfy.samplers.CFGGuider.sample
comfy.samplers.CFGGuider.sample = lambda *args, **kwargs: sample(*args, **kwargs)


@PromptServer.instance.routes.post("/earlier_pack/enqueue")
async def enqueue(request):
    graph, outputs = await request.json()
    PromptServer.instance.prompt_queue.enqueue((0, "id", graph, {}, outputs, {}))
    await asyncio.sleep(0.5)  # Time for the worker to take the item, if it can.
    return web.Response()
"""


def test_changed_host_keeps_queue_blocked_and_logs_each_mismatch(tmp_path):
    with start_policy_server(tmp_path, "", run_before_pack(CHANGED_HOST)) as server:
        assert server.session.get(server.url + "/safeguard/status").status_code == 503
        result = submit_job(server, build_demo_graph())
        assert (result.status, result.response["error"]["type"]) == (400, "safeguard_closed")
        assert server.session.post(server.url + "/earlier_pack/enqueue", json=[build_demo_graph(), [SAVE_ID]]).ok
        queue = server.get("/queue").json()
        assert (len(queue["queue_pending"]), queue["queue_running"]) == (1, [])
    log = (tmp_path / "server.log").read_text(errors="replace")
    for message in (
        "execution.PromptQueue.put: expected (item), found nothing",
        "execution.get_output_from_returns: expected (return_values, obj), found nothing",
        "server.PromptServer.send_sync: expected (event, data, sid), found (sid, event, data)",
        "execution.validate_prompt: expected async (prompt_id, prompt, partial_execution_list), "
        "found async (prompt_id, prompt, partial_execution_list, user)",
    ):
        assert message in log
    assert "CFGGuider.sample" not in log


def test_host_exits_if_queue_cannot_be_patched(tmp_path, monkeypatch):
    (tmp_path / "policy.toml").touch()
    monkeypatch.setattr(bootstrap, "get_policy_directory", lambda: tmp_path)
    with pytest.raises(SystemExit, match=r"neither execution\.PromptQueue\.put"):
        bootstrap.QueueInterceptor(SimpleNamespace(queue=[]))


def forward_call(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


WRAPPERS = {
    "unwrapped": lambda function: function,
    "variadic": forward_call,
    "functools.wraps": lambda function: functools.wraps(function)(forward_call(function)),
    "variadic under functools.wraps": lambda function: WRAPPERS["functools.wraps"](forward_call(function)),
    "renamed prefix": lambda function: lambda guider, first, *rest, **options: None,
}
DEFINITIONS = {
    "def sample(self, noise, seed=None)": None,
    "def sample(self, noise, seed=None, extra=None)": "found (noise, seed, extra)",
    "def sample(self, seed, noise)": "found (seed, noise)",
    "def sample(self, noise, *args)": "found (noise, *args)",
    "async def sample(self, noise, seed=None)": "found async (noise, seed)",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("definition", DEFINITIONS)
def test_foreign_wrapper_neither_causes_nor_hides_mismatch(tmp_path, monkeypatch, definition, wrapper):
    (tmp_path / "changed_host.py").write_text(f"class Guider:\n    {definition}: ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    target = Target("changed_host", "Guider.sample", Signature(("noise", "seed")))
    guider_class = target.get_owner(None)
    guider_class.sample = WRAPPERS[wrapper](guider_class.sample)
    mismatch = host_patches.describe_mismatch(target, None)
    del sys.modules["changed_host"]
    if expected_text := DEFINITIONS[definition]:
        assert f"changed_host.Guider.sample: expected (noise, seed), {expected_text}" in mismatch
    else:
        assert mismatch is None
