"""Helpers and mock node packs for the tests."""
