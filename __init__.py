"""Safeguard: ComfyUI nodes that keep harmful content and offensive text out of generated images."""

from typing import Any

WEB_DIRECTORY = "js"


async def comfy_entrypoint() -> Any:
    # Imported here so that `models` and `utils` stay usable without ComfyUI.
    from .host import node_status
    from .policy.bootstrap import QueueInterceptor

    # First, so that with a policy in place any error below leaves the queue blocked.
    server = node_status.get_server()
    interceptor = QueueInterceptor(server)

    from comfy_api.latest import ComfyExtension, io

    from .demo.loader import SafeguardDemoModel
    from .editor import routes
    from .nodes.discovery import bind_policy, load_node_classes
    from .nodes.policy import SafeguardPolicyPicture

    node_classes = [*load_node_classes(), SafeguardDemoModel]
    if interceptor.has_policy:
        node_classes.append(SafeguardPolicyPicture)

    class SafeguardExtension(ComfyExtension):
        async def on_load(self) -> None:
            if server:
                routes.add_routes(server)
            interceptor.start_enforcing()

        async def get_node_list(self) -> list[type[io.ComfyNode]]:
            policy = interceptor.enforcer.guards if interceptor.enforcer else None
            return [bind_policy(node_class, policy) for node_class in node_classes]

    return SafeguardExtension()
