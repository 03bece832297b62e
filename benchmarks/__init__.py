"""Benchmarks. Every one reports its baseline too."""
