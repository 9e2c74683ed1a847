"""Throughput on the CPU, and the host's time for a step."""
