"""Reading labels from files: array stores, AnnData, delimited text and Parquet."""
