"""One module or folder for each file format, and their registry. Nothing here uses dask."""
