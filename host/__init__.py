"""The adapter to ComfyUI's internals."""
