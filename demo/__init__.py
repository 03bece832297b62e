"""The files and the loader node of the demo model, a tiny text-to-image model."""
