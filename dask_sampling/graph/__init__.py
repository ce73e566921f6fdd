"""Builds the dask graphs of samples and opened arrays."""
