"""Pictures that were decoded lately. Each turn of a chat sends its earlier images again."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable

from tandem.core.pictures import Picture


class Shelf:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # in bytes of pixels
        self._held = 0
        self._entries: OrderedDict[Hashable, tuple[Picture, ...]] = OrderedDict()  # oldest first
        self._lock = threading.Lock()

    def get(self, key: Hashable, render: Callable[[], Iterable[Picture]]) -> tuple[Picture, ...]:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        pictures = tuple(render())
        with self._lock:
            if key not in self._entries and _weight(pictures) <= self._capacity // 2:
                self._entries[key] = pictures
                self._held += _weight(pictures)
            while self._held > self._capacity:
                self._held -= _weight(self._entries.popitem(last=False)[1])
        return pictures


def _weight(pictures: tuple[Picture, ...]) -> int:
    return sum(len(picture.pixels) + 1024 for picture in pictures)  # tiny ones cost memory too
