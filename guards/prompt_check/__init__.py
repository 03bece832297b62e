"""Rejects a prompt that contains offensive language."""
