"""Blosc2 frames."""
