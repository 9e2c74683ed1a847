"""The chaos run: faults of every kind under load, with each answer and KV block checked."""
