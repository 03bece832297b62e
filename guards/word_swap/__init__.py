"""Replaces offensive words that a prompt asks to render."""
