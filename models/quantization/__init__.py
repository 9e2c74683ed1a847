"""Quantized weights: the formats that checkpoints store, and rounding as a model loads."""
