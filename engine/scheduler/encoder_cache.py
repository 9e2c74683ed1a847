"""Which pictures' embeddings the device has, and what a step must encode. No tensors."""

from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

from tandem.core.pictures import Picture, pictures_touching, rope_origins
from tandem.core.request import Request
from tandem.core.stats import Counters
from tandem.engine.batch_limits import EncoderLimits
from tandem.engine.scheduler.output import MARKER, TEXT, EncoderInputs

Rows = NDArray[np.int32]
Key = tuple[str | None, bytes]  # the cache salt, and the picture's digest


class EncoderCache:
    """The cache has a row for each token of a picture, and evicts the least recently used picture.

    Steps run in the order in which they are scheduled. So only the pictures of the step that is
    being scheduled must stay, and one that is evicted too early is merely encoded again.
    """

    def __init__(self, limits: EncoderLimits, counters: Counters) -> None:
        self._limits = limits
        self._counters = counters
        self.reset_cache()
        self._begin_step()

    def reset_cache(self) -> None:
        self._rows: OrderedDict[Key, Rows] = OrderedDict()  # the next to be evicted comes first
        self._free: Rows = np.arange(self._limits.cache_tokens, dtype=np.int32)

    def add_chunk(self, request: Request, chunk: range, entry: int) -> int:
        """Adds a chunk to the step, up to any picture that has no room. Returns its length.

        That is more than was asked for if the chunk lies in a picture that may not be split.
        """
        if not chunk or not request.has_pictures_from(chunk.start):
            return len(chunk)
        if self._limits.unsplit_tokens:
            chunk = _end_outside_pictures(request, chunk)
        found = {}
        for picture in pictures_touching(request.pictures, chunk.start, chunk.stop):
            if picture.start < chunk.stop and picture.end > chunk.start:
                rows = self._find_or_allocate(request, picture, picture.start < chunk.start)
                if rows is None:
                    chunk = range(chunk.start, picture.start)
                    break
                found[picture.start] = rows
        if chunk:
            self._marks[entry] = _marks(request, chunk, found)
        return len(chunk)

    def end_step(self) -> EncoderInputs | None:
        if not self._marks:
            return None
        marks = list(self._marks.values())
        starts = np.cumsum([0, *map(len, marks[:-1])]).tolist()
        targets = np.concatenate([self._free[:0], *(self._rows[key] for key in self._new)])
        firsts = dict(zip(self._marks, starts, strict=True))
        inputs = EncoderInputs(tuple(self._new.values()), targets, np.concatenate(marks), firsts)
        self._begin_step()
        return inputs

    def _begin_step(self) -> None:
        self._marks: dict[int, Rows] = {}  # by entry
        self._new: dict[Key, Picture] = {}
        self._used: set[Key] = set()
        self._patches = self._used_tokens = 0

    def _find_or_allocate(self, request: Request, picture: Picture, is_begun: bool) -> Rows | None:
        key, counters = (request.params.cache_salt or None, picture.digest), self._counters
        if key in self._rows:
            counters.encoder_cache_queries += not is_begun
            counters.encoder_cache_hits += not is_begun
        elif self._allocate(key, picture):
            counters.encoder_cache_queries += 1
        else:
            return None
        self._rows.move_to_end(key)
        self._used_tokens += picture.tokens * (key not in self._used)
        self._used.add(key)
        return self._rows[key]

    def _allocate(self, key: Key, picture: Picture) -> bool:
        limits, tokens = self._limits, picture.tokens
        patches = self._patches + picture.size.frames * tokens * limits.patches_per_token
        if patches > limits.patches or self._used_tokens + tokens > limits.cache_tokens:
            return False
        while len(self._free) < tokens:  # this step's pictures come last, and are not reached
            self._free = np.concatenate([self._free, self._rows.popitem(last=False)[1]])
        self._rows[key], self._free = self._free[:tokens].copy(), self._free[tokens:]
        self._new[key], self._patches = picture, patches
        return True


def _end_outside_pictures(request: Request, chunk: range) -> range:
    """Stops before the picture that the chunk would split. If that leaves nothing, it goes to the
    picture's end instead, since no later step need have a larger budget.

    A chunk may start inside a picture: the prefix cache's blocks were computed with all of it.
    """
    for picture in pictures_touching(request.pictures, chunk.stop - 1, chunk.stop):
        if picture.start < chunk.stop < picture.end:
            return range(chunk.start, picture.start if chunk.start < picture.start else picture.end)
    return chunk


def _marks(request: Request, chunk: range, found: dict[int, Rows]) -> Rows:
    """The chunk's `EncoderInputs.marks`. `found` has its pictures' cache rows, by their starts."""
    indices = np.arange(chunk.start, chunk.stop)
    placed = list(rope_origins(request.pictures))
    passed = np.searchsorted([picture.end for picture, *_ in placed], indices, side="right")
    offsets = np.array([0, *(offset for *_, offset in placed)])
    marks = np.full((len(chunk), 4), TEXT, np.int32)
    marks[:, 1:] = (indices + offsets[passed])[:, None]
    markers = [index for picture, *_ in placed for index in (picture.start - 1, picture.end)]
    marks[np.isin(indices, markers), 0] = MARKER
    for picture, origin, _ in placed:
        if picture.start in found:
            inside = (indices >= picture.start) & (indices < picture.end)
            own = indices[inside] - picture.start
            marks[inside, 0] = found[picture.start][own]
            marks[inside, 1] = origin + picture.time
            marks[inside, 2:] = origin + np.stack(divmod(own, picture.columns), axis=1)
    return marks
