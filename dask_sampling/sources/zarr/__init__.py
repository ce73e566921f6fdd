"""Zarr arrays, in formats 2 and 3."""
