"""Choosing rows from blocks of labels, with NumPy alone and no I/O."""
