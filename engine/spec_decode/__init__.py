"""Speculative decoding: the proposers, and how many drafts a step tries."""
