"""The size limits of a batch. The scheduler keeps to them, and the device's buffers fit them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EncoderLimits:
    """Any one picture that the ingress accepts fits both `patches` and `cache_tokens`."""

    patches: int = 0  # the most that the vision tower takes in one step
    cache_tokens: int = 0  # the size of the encoder cache
    patches_per_token: int = 1  # of one frame
    unsplit_tokens: int = 0  # if not 0, no chunk ends inside a picture, which has at most so many


@dataclass(frozen=True)
class GroupShape:
    """The block tables of the layers that have one `AttentionCacheSpec`."""

    window: int = 0  # in tokens; 0 for all
    tables: int = 1  # a block holds only so many layers, so more of them need more tables
    parts: int = 1  # the blocks that a table has for `block_size` tokens, if its tokens are large


@dataclass(frozen=True)
class BatchLimits:
    max_rows: int  # --max-num-seqs
    max_length: int  # --max-model-len
    token_budget: int  # --max-num-batched-tokens; all decoding rows run even if they exceed it
    block_size: int
    width: int = 1  # the most tokens of a decoding row in one step: its last one, and k drafts
    encoder: EncoderLimits = EncoderLimits()
    groups: tuple[GroupShape, ...] = (GroupShape(),)  # of the layers that attend
    state_blocks: int = 0  # that one recurrent state takes, if the model has such layers
    adapter_slots: int = 0  # --max-loras, if there are adapters

    @property
    def table_parts(self) -> list[int]:
        return [group.parts for group in self.groups for _ in range(group.tables)]

    @property
    def max_tokens(self) -> int:
        """A picture that may not be split can take a step beyond its budget."""
        return max(self.token_budget + self.encoder.unsplit_tokens, self.max_rows * self.width)

    @property
    def max_depth(self) -> int:
        return self.blocks_for(self.max_length)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
