"""The sizes of a batch, which the scheduler keeps to and the buffers are made for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EncoderLimits:
    """Any one picture that the ingress lets through fits both."""

    patches: int = 0  # that the tower takes in one step
    cache_tokens: int = 0
    patches_per_token: int = 1  # of one frame


@dataclass(frozen=True)
class BatchLimits:
    max_rows: int
    max_length: int  # of one request
    token_budget: int  # of one step; decoding rows all run even if they exceed it
    block_size: int
    width: int = 1  # k + 1, for the most drafts that a step may have
    encoder: EncoderLimits = EncoderLimits()

    @property
    def max_tokens(self) -> int:
        return max(self.token_budget, self.max_rows * self.width)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
