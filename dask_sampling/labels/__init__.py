"""Labels in files and containers, turned into the blocks that rows are chosen from."""
