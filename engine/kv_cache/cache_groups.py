"""All of a model's cache groups: the blocks that its requests take, and the prefixes they find."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.attention_group import AttentionGroup
from tandem.engine.kv_cache.cache_group import CacheGroup, Digests
from tandem.engine.kv_cache.state_group import StateGroup


class CacheGroups:
    def __init__(self, limits: BatchLimits) -> None:
        self._limits = limits
        self._groups: list[CacheGroup] = [
            AttentionGroup(number, limits) for number in range(len(limits.groups))
        ]
        if limits.state_blocks:
            self._groups.append(StateGroup(len(self._groups), limits))
        self.columns = sum(limits.table_parts)  # the tables' blocks for one index
        self.keep_all_tokens = not any(group.window for group in self._groups)

    def __iter__(self) -> Iterator[CacheGroup]:
        return iter(self._groups)

    @property
    def sizes(self) -> tuple[tuple[int, float], ...]:
        """For `Endpoint.groups`."""
        size = self._limits.block_size
        return tuple((g.width, max(g.window, size) if g.window else math.inf) for g in self._groups)

    def blocks_held(self, tokens: int) -> int:
        """By a request that decodes at this length."""
        return sum(group.held(self._limits.blocks_for(tokens)) for group in self._groups)

    def most_taken(self, tokens: int) -> int:
        """The blocks that a request of this length may take at once, while its prompt runs."""
        return sum(group.most_taken(self._limits.blocks_for(tokens)) for group in self._groups)

    def longest_request(self, num_blocks: int) -> int:
        """In tokens. With a window in every layer a pool sets no limit, and this is then as long as
        the model's or as the pool, whichever is longer."""
        size = self._limits.block_size
        depths = range(1, max(num_blocks, self._limits.max_depth) + 1)
        return size * bisect_right(depths, num_blocks, key=lambda d: self.most_taken(d * size))

    def growth(self, length: int, more: int) -> int:
        """What so many more tokens take, in blocks times `block_size`."""
        if self.keep_all_tokens:
            return more * self.columns
        held = self.blocks_held
        return max(held(length + more) - held(length), 0) * self._limits.block_size


@dataclass(frozen=True, slots=True)
class Search:
    """A `PrefixSearch` through these groups."""

    groups: CacheGroups
    digests: Digests
    depth: int
    most: int

    @property
    def can_stop_anywhere(self) -> bool:
        return self.groups.keep_all_tokens

    def deepest(self, is_cached: Callable[[bytes], bool]) -> int:
        return self.depths(is_cached)[0]

    def depths(self, is_cached: Callable[[bytes], bool]) -> tuple[int, int]:
        """The deepest from which all groups can go on, and from which those without a window can.
        The second is the first if there are none such."""
        depth, windowed = self.most, [group for group in self.groups if group.window]
        for group in (whole := [group for group in self.groups if not group.window]):
            depth = group.deepest(self.depth, depth, self.digests, is_cached)
        shared, settled = depth, None
        while depth != settled:
            settled = depth
            for group in windowed:
                depth = group.deepest(self.depth, depth, self.digests, is_cached)
        return depth, shared if whole else depth

    def hashes(self, group: CacheGroup, depth: int) -> Iterable[bytes]:
        """Of the blocks that the group lacks in order to go on from `depth`."""
        return group.hashes(self.digests(range(max(group.first_needed(depth), self.depth), depth)))
