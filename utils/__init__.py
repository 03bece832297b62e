"""General-purpose helpers. They import nothing of ComfyUI, and nothing else of the pack."""
