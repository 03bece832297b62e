"""Trains and loads a LoRA that renders benign substitutes in place of offensive words."""
