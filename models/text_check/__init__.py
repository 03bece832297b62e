"""The pipeline from images to offensive text regions and their masks."""
