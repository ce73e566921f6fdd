"""Runs the command line as ``python -m dask_sampling``."""

from dask_sampling.cli.main import main

if __name__ == "__main__":
    main()
