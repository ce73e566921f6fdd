"""Decoders, which turn the stored bytes of a chunk into its values."""
