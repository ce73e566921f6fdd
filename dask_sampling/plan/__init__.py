"""Plans reads with NumPy alone: no I/O, and no graph."""
