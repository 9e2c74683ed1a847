"""The new requests that an ingress holds back while the prefill actors have enough to do.

A request that has been routed reserves blocks and is tied to its two actors. One that is still here
holds nothing, and can go to an actor that has only just started or changed its role.
"""

from collections.abc import Iterator
from typing import Generic

from tandem.cluster.common.messages import QueueStats
from tandem.cluster.ingress.actor_load import PrefixHashes
from tandem.cluster.ingress.router import Router
from tandem.core.fair_queue import FairQueue, Item, Queueable


class RequestQueue(Generic[Item]):
    def __init__(self, router: Router) -> None:
        self._router = router
        self._waiting: FairQueue[Item] = FairQueue()

    @property
    def queued(self) -> QueueStats:
        return QueueStats(len(self._waiting), self._waiting.tokens)

    def enqueue_if_busy(
        self, item: Item, request: Queueable, length: int, prefix_hashes: PrefixHashes
    ) -> bool:
        """Returns whether the request is now in the queue, which it may leave at once."""
        router = self._router
        if not (self._waiting or router.prefill_is_full) or router.is_local(length, prefix_hashes):
            return False
        self._waiting.add(item, request, length)
        return True

    def remove(self, item: Item) -> None:
        self._waiting.discard(item)

    def dequeue_ready(self) -> Iterator[Item]:
        """Route each before asking for the next."""
        waiting, router = self._waiting, self._router
        while waiting:
            if not router.prefill_is_full:
                item = waiting.first()
            elif not router.may_pass_long_prompts(waiting.length_of(item := waiting.shortest())):
                return
            waiting.serve(item)
            yield item
