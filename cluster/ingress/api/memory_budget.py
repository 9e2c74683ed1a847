"""Limits the memory that an ingress's requests take together, for their bodies or their media."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tandem.cluster.common.errors import Overloaded
from tandem.media.attachment import ReserveMemory


class MemoryBudget:
    def __init__(self, capacity: int, contents: str, flag: str) -> None:
        """A refusal names what the memory holds, and the flag that sets `capacity`."""
        self._contents, self._flag = contents, flag
        self._capacity = capacity
        self._reserved: dict[object, int] = {}  # bytes, by request
        self._total_reserved = 0
        self._lock = threading.Lock()

    @contextmanager
    def reservation(self) -> Iterator[ReserveMemory]:
        """Yields one request's ReserveMemory, for any thread. Its bytes are released on exit."""
        key = object()
        self._reserved[key] = 0
        try:
            yield lambda size: self._reserve(key, size)
        finally:
            with self._lock:
                self._total_reserved -= self._reserved.pop(key)

    def _reserve(self, key: object, size: int) -> None:
        """A request that is alone may take any amount, or a large one could never run."""
        with self._lock:
            if key not in self._reserved:  # its client has left, and a thread still works for it
                raise Overloaded("the request has ended")
            is_alone = self._total_reserved == self._reserved[key]
            if size > 0 and not is_alone and self._total_reserved + size > self._capacity:
                raise Overloaded(
                    f"{self._contents} in flight take {self._total_reserved >> 20:,} MiB, and "
                    f"this request's would pass the {self._capacity >> 20:,} of "
                    f"{self._flag}; try again later"
                )
            self._reserved[key] += size
            self._total_reserved += size
