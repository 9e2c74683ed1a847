"""Throughput and latency on one GPU."""
