"""Lists what an HDF5 file holds, in the form that Zarr can store."""
