"""Conditioned Activation Transport."""
