"""NEEDS A DOCSTRING."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BlockCounts:
    total: int
    free: int
    cached: int  # held by nobody, but still found by its hash
    used: int
