"""An LRU cache of decoded pictures, since each turn of a chat sends its earlier images again."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable

from tandem.core.pictures import Picture


class DecodedCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # in bytes of pixels
        self._used_bytes = 0
        self._entries: OrderedDict[Hashable, tuple[Picture, ...]] = OrderedDict()  # oldest first
        self._lock = threading.Lock()

    def get(self, key: Hashable, decode: Callable[[], Iterable[Picture]]) -> tuple[Picture, ...]:
        """On a miss, calls `decode` outside the lock, so that threads decode in parallel."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        pictures = tuple(decode())
        with self._lock:
            if key not in self._entries and _size_in_bytes(pictures) <= self._capacity // 2:
                self._entries[key] = pictures
                self._used_bytes += _size_in_bytes(pictures)
            while self._used_bytes > self._capacity:
                self._used_bytes -= _size_in_bytes(self._entries.popitem(last=False)[1])
        return pictures


def _size_in_bytes(pictures: tuple[Picture, ...]) -> int:
    return sum(len(picture.pixels) + 1024 for picture in pictures)  # tiny ones cost memory too
