"""Protects ComfyUI's official templates in the editor, and runs them on a server with small random models."""
