"""Reads the text in images, and acts on what is offensive."""
