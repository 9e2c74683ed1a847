"""The line between the blocks open to new prompts and those kept for running requests to grow."""

from collections.abc import Iterable
from dataclasses import dataclass

from tandem.engine.sequence import Sequence


@dataclass
class Watermark:
    """It starts as a fixed share of the pool. Once the controller has set a headroom, it follows
    the requests: each keeps that many tokens free, or fewer if it may not make so many."""

    ratio: float
    headroom: int | None = None

    def kept_tokens(self, pool_tokens: int, sequences: Iterable[Sequence]) -> float:
        if self.headroom is None:
            return (1 - self.ratio) * pool_tokens
        return sum(map(self.growth, sequences))

    def growth(self, sequence: Sequence) -> int:
        return min(sequence.request.max_length - len(sequence.tokens), self.headroom or 0)
