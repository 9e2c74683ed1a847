"""Tensor parallelism: rank 0 leads, and the other ranks repeat each of its steps."""
