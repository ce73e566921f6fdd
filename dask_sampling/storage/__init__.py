"""Byte ranges and codecs. Nothing here knows an array format, or dask."""
