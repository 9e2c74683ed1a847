"""Frozen descriptions of a model's parts: their sizes, weights and caches, with no tensor."""
