"""Decoders that give chosen bytes of stored chunks, and skip what work they can."""
