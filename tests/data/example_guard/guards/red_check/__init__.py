"""An example of a guard: it flags images that are mostly red."""
