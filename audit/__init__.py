"""Generates baseline and guarded images from the same prompts and seeds, and compares them."""
