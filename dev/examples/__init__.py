"""Builds `example_workflows/` in the real editor."""
