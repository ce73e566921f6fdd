"""Saved samples: their layout, and the files that hold them."""
