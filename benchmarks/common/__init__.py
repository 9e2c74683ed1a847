"""What the benchmarks share: models, workloads, a server process and its client."""
