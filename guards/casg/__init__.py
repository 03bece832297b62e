"""Conflict-aware Adaptive Safety Guidance (CASG) in latent space, arXiv 2602.20880."""
