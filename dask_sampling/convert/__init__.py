"""Copies HDF5 files to Zarr stores."""
