"""Detectors and text processing in torch and Python. Nothing here imports ComfyUI."""
