"""The text that a prompt asks to render, and the substitutes for its offensive words."""
