"""Loading weights: checkpoint formats, name mapping, dummy weights and tensor-parallel shards."""
