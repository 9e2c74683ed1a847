"""How a KV pool's blocks are used, as the metrics and the controller see it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BlockCounts:
    total: int
    free: int
    cached: int  # held by nobody, but still found by its hash
    used: int
