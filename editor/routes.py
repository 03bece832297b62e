"""The HTTP routes that the editor extension calls."""

import asyncio
from typing import TYPE_CHECKING, Any

from aiohttp import web

from ..host.workflow import node_specs
from ..host.workflow.graph import Prompt
from . import planner, result_store, side_channels

if TYPE_CHECKING:
    from server import PromptServer


def _get_workflow_id(extra_data: dict[str, Any]) -> str | None:
    match extra_data:
        case {"extra_pnginfo": {"workflow": {"id": str(workflow_id)}}}:
            return workflow_id
    return None


def compute_plan_report(prompt: Prompt) -> dict[str, Any]:
    return planner.build_plan(node_specs.build_graph(prompt)).to_report()


def add_routes(server: "PromptServer") -> None:
    server.add_on_prompt_handler(side_channels.prepare_request)

    @server.routes.post("/safeguard/plan")
    async def post_plan(request: web.Request) -> web.Response:
        try:
            prompt = await request.json()
            if not isinstance(prompt, dict):
                raise ValueError("Send a graph in ComfyUI's API format.")
            return web.json_response(await asyncio.to_thread(compute_plan_report, prompt))
        except ValueError as error:
            return web.json_response({"error": str(error)}, status=400)

    @server.routes.get("/safeguard/results/{prompt_id}")
    async def get_results(request: web.Request) -> web.Response:
        prompt_id = request.match_info["prompt_id"]
        queue = server.prompt_queue
        # The host announces a job's end before the job enters the history.
        running_items, _ = queue.get_current_queue_volatile()
        completed_items = queue.get_history(prompt_id, map_function=lambda entry: entry["prompt"]).values()
        for _, item_id, prompt, extra_data, output_ids, *_ in (*running_items, *completed_items):
            if item_id == prompt_id:
                results = result_store.find_results(prompt, output_ids)
                return web.json_response({"workflow": _get_workflow_id(extra_data), "nodes": results})
        return web.json_response({"error": "No such prompt is running or in the history."}, status=404)
