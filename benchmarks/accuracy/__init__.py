"""Perplexity under quantization, and agreement with outside evaluation tools."""
