"""The blocks of attention layers, with or without a window.

A long prompt does not get windowed blocks for all its tokens. Its table repeats a ring of them that
is long enough for a window and a chunk, so nothing has to be allocated while it runs.
"""

from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.block_pool import BlockPool
from tandem.engine.kv_cache.cache_group import CacheGroup, Start
from tandem.engine.sequence import NO_BLOCK, Sequence

# Indices that are kept before a window, and handed off with it. The next turn of a chat then finds
# its window even though the template has changed the last few tokens.
_MARGIN = 1


class AttentionGroup(CacheGroup):
    def __init__(self, number: int, limits: BatchLimits) -> None:
        widths = [group.tables * group.parts for group in limits.groups]
        super().__init__(number, widths[number], limits.groups[number].window, limits.block_size)
        self._first_column, self._columns = sum(widths[:number]), sum(widths)
        self._window_blocks = limits.blocks_for(self.window)
        self._ring = self._window_blocks + _MARGIN + limits.blocks_for(limits.max_tokens) + 1

    def count_new(self, start: Start) -> int:
        count, shared = start.end - start.depth, len(self._shared_window(start))
        return self.width * (min(count, self._ring + shared) if self.window else count)

    def most_taken(self, depth: int) -> int:
        most = self._ring + 2 * self._window_blocks  # with the hit's window and a shared one
        return self.width * (min(depth, most) if self.window else depth)

    def held(self, depth: int) -> int:
        return self.width * (depth - self._first_kept(depth - 1))

    def allocate(self, pool: BlockPool, sequence: Sequence, start: Start, hits: list[int]) -> None:
        self._set(sequence, range(self.first_needed(start.depth), start.depth), hits)
        shared, own = self._shared_window(start), range(start.depth, start.end)
        if not self.window or len(own) <= self._ring + len(shared):
            self._set(sequence, own, pool.allocate(self.width * len(own)))
            return
        self._set(sequence, shared, pool.allocate(self.width * len(shared)))
        indices = [index for index in own if index not in shared]
        for turn, index in enumerate(indices):
            if turn < self._ring:
                blocks = pool.allocate(self.width)
            else:
                earlier = self._place(indices[turn - self._ring])
                sequence.reused.add(earlier.start)
                pool.hold(blocks := sequence.blocks[earlier])
            sequence.blocks[self._place(index)] = blocks

    def advance(self, pool: BlockPool, sequence: Sequence, depth: int, may_publish: bool) -> None:
        for index in range(sequence.published, depth) if may_publish else ():
            place = self._place(index)
            if sequence.blocks[place.start] != NO_BLOCK and place.start not in sequence.reused:
                self._publish(pool, sequence, index, sequence.blocks[place])
        if self.window:
            self._drop(
                pool, sequence, self._first_kept(sequence.published), self._first_kept(depth)
            )

    def blocks_at(self, sequence: Sequence, index: int) -> list[int]:
        return sequence.blocks[self._place(index)]

    def skip_to(self, pool: BlockPool, sequence: Sequence, depth: int) -> None:
        first = max(self.first_needed(depth), sequence.published)
        self._drop(pool, sequence, sequence.published, first)
        for index in range(first, depth):
            hashes = self.hashes([sequence.block_hash(index, self.block_size)])
            for place, digest in enumerate(hashes, self._place(index).start):
                for hit in pool.find([digest]):
                    pool.hold([hit])
                    pool.release([sequence.blocks[place]])
                    sequence.blocks[place] = hit

    def expect(self, pool: BlockPool, sequence: Sequence) -> int:
        first = self._first_kept((len(sequence.tokens) - 1) // self.block_size)
        self._drop(pool, sequence, 0, first)
        return max(first, sequence.published)

    def send(
        self, pool: BlockPool, sequence: Sequence, wanted: int, new: range, is_last: bool
    ) -> tuple[range, list[int]]:
        """A window moves on until the last offer, so it goes with that."""
        if self.window and not is_last:
            return range(0), []
        if self.window:
            held = (index for index in range(wanted, new.stop) if self._has(sequence, index))
            new = range(next(held, new.stop), new.stop)
        return new, self._get(sequence, new)

    def receive(self, pool: BlockPool, sequence: Sequence, span: range) -> list[int]:
        if self.window:
            self._drop(pool, sequence, sequence.published, span.start)
        return self._get(sequence, span)

    def _shared_window(self, start: Start) -> range:
        """Indices that stay out of the ring, so that the cache gets them."""
        return range(max(self.first_needed(start.shared), start.depth), start.shared)

    def _first_kept(self, depth: int) -> int:
        return self.first_needed(max(depth - _MARGIN, 0))

    def _place(self, index: int) -> slice:
        first = index * self._columns + self._first_column
        return slice(first, first + self.width)

    def _has(self, sequence: Sequence, index: int) -> bool:
        return sequence.blocks[self._place(index).start] != NO_BLOCK

    def _get(self, sequence: Sequence, indices: range) -> list[int]:
        """Column by column."""
        return [block for column in self._slices(indices) for block in sequence.blocks[column]]

    def _set(self, sequence: Sequence, indices: range, blocks: list[int]) -> None:
        """From blocks that are ordered by index."""
        for part, column in enumerate(self._slices(indices)):
            sequence.blocks[column] = blocks[part :: self.width]

    def _slices(self, indices: range) -> list[slice]:
        first, end = self._place(indices.start).start, indices.stop * self._columns
        return [slice(first + part, end, self._columns) for part in range(self.width)]

    def _drop(self, pool: BlockPool, sequence: Sequence, first: int, end: int) -> None:
        for index in range(first, end):
            if self._has(sequence, index):
                pool.release(sequence.blocks[place := self._place(index)])
                sequence.blocks[place] = [NO_BLOCK] * self.width
