"""The new requests that an ingress holds back while the prefill actors have enough to do.

A request that has been routed reserves blocks and is tied to its two actors. One that is still here
holds nothing, and can go to an actor that has only just started or changed its role.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

from tandem.cluster.common.messages import QueueStats
from tandem.cluster.ingress.router import PrefixHashes, Router

Item = TypeVar("Item")


class RequestQueue(Generic[Item]):
    def __init__(self, router: Router) -> None:
        self._router = router
        self._lengths: OrderedDict[Item, int] = OrderedDict()
        self._tokens = 0

    @property
    def queued(self) -> QueueStats:
        return QueueStats(len(self._lengths), self._tokens)

    def enqueue_if_busy(self, item: Item, length: int, prefix_hashes: PrefixHashes) -> bool:
        """Returns whether the request has to wait, and is now in the queue."""
        router = self._router
        if not (self._lengths or router.prefill_is_full) or router.is_local(length, prefix_hashes):
            return False
        self._lengths[item] = length
        self._tokens += length
        return True

    def remove(self, item: Item) -> None:
        self._tokens -= self._lengths.pop(item, 0)

    def dequeue_ready(self) -> Iterator[Item]:
        """Route each before asking for the next."""
        while self._lengths and not self._router.prefill_is_full:
            self.remove(item := next(iter(self._lengths)))
            yield item
