"""Analyzes graphs in ComfyUI's API format, for Protect and for the policy."""
