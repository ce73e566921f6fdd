"""Balanced batches for training loops."""
