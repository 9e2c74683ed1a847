"""Tokenizers, their settings, and incremental detokenization."""
