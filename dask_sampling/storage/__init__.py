"""Reads byte ranges of files and URLs. Nothing here knows about array formats or dask."""
