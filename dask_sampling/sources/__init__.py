"""One source for each format: a small address that reads chosen rows. Nothing here knows dask."""
