"""Locates and patches the text layers: the attention blocks that determine the text rendered in an image."""
