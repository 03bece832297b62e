"""CASG in text space: SAFREE's projection of harmful tokens, by category."""
