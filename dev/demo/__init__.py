"""Trains and samples the demo model, and recognizes the content of its images."""
