"""Structured output: writes grammars, checks them, and computes token masks with llguidance."""
