"""The memory that an ingress's images and videos take, from upload to last token."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tandem.cluster.common.errors import Overloaded
from tandem.media.attachment import Reserve


class MediaRoom:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._shares: dict[object, int] = {}  # in bytes
        self._taken = 0
        self._lock = threading.Lock()

    @contextmanager
    def share(self) -> Iterator[Reserve]:
        """Gives a Reserve, for any thread. All its bytes come back at the end."""
        key = object()
        self._shares[key] = 0
        try:
            yield lambda size: self._take(key, size)
        finally:
            with self._lock:
                self._taken -= self._shares.pop(key)

    def _take(self, key: object, size: int) -> None:
        """A request that is alone may take any amount, or some could never run."""
        with self._lock:
            if key not in self._shares:  # its client has left, and a thread still works for it
                raise Overloaded("the request has ended")
            is_alone = self._taken == self._shares[key]
            if size > 0 and not is_alone and self._taken + size > self._capacity:
                raise Overloaded(
                    f"images and videos in flight take {self._taken >> 20:,} MiB, and this "
                    f"request's would pass the {self._capacity >> 20:,} of --max-media-memory; "
                    "try again later"
                )
            self._shares[key] += size
            self._taken += size
