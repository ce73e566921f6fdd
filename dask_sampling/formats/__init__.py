"""One module or folder for each format, and what they share. Nothing here knows dask."""
