"""Cluster-balanced samples from arrays too big for memory."""
