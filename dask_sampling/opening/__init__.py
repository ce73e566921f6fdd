"""Turns what a caller names, such as a path, a glob or an open object, into sources and columns."""
