"""HDF5 datasets, and the netCDF-4, PyTables and MATLAB files built on them."""
