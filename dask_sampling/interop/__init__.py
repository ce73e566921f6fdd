"""Samples of things that hold several arrays: AnnData, xarray and mappings."""
