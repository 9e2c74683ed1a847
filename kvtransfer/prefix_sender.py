"""Offers cached blocks to a peer that asks for them by their hashes.

Transports read the device's pool, so blocks of the host tier are restored first.
"""

from functools import partial

from tandem.engine.kv_cache.cache_groups import Search
from tandem.engine.kv_cache.kv_cache_manager import KVCacheManager
from tandem.kvtransfer.kv_sender import KVSender
from tandem.kvtransfer.messages import FetchPrefix, FindPrefix, Offer, Outbox, PrefixFound, Refused
from tandem.kvtransfer.tickets import Ticket

_MAX_PARTS = 32  # a pool so full that a prefix would need more round trips does not send it


class PrefixSender:
    def __init__(self, kv_cache: KVCacheManager, outbox: Outbox, kv_sender: KVSender) -> None:
        self._kv_cache = kv_cache
        self._outbox = outbox
        self._kv_sender = kv_sender
        # Fetches that have no answer yet, by id.
        self.without_room: dict[str, FetchPrefix] = {}  # until saves have freed blocks
        self._restoring: dict[str, FetchPrefix] = {}

    @property
    def is_idle(self) -> bool:
        return not self.without_room and not self._restoring

    def find(self, find: FindPrefix) -> None:
        pools, first = self._kv_cache.pools, find.depth

        def digests(indices: range) -> tuple[bytes, ...]:
            return find.hashes[indices.start - first : indices.stop - first]

        search = Search(self._kv_cache.groups, digests, first, first + len(find.hashes))
        depth = search.deepest(lambda digest: any(digest in pool for pool in pools))
        self._outbox.to_actor(find.receiver, PrefixFound(find.request_id, depth))

    def fetch(self, fetch: FetchPrefix) -> None:
        name, leases = fetch.request_id, self._kv_sender.leases.open.values()
        if name not in self._restoring and all(lease.request_id != name for lease in leases):
            self._answer(fetch)

    def cancel(self, request_id: str) -> None:
        self.without_room.pop(request_id, None)
        self._restoring.pop(request_id, None)

    def step(self) -> None:
        for fetch in list(self.without_room.values()):
            self._answer(fetch)

    def _answer(self, fetch: FetchPrefix) -> None:
        kv_cache, host = self._kv_cache, self._kv_cache.host
        self.without_room.pop(fetch.request_id, None)
        if not host or not (hashes := host.match(fetch.hashes)):
            self._offer(fetch)
        elif (blocks := kv_cache.allocate_for_cache(len(hashes), keep=hashes)) is None:
            self.without_room[fetch.request_id] = fetch
        elif len(blocks) * _MAX_PARTS < len(hashes):
            kv_cache.pool.release(blocks)
            self._refuse(fetch, "its pool is too full")
        else:
            self._restoring[fetch.request_id] = fetch
            host.load(hashes[: len(blocks)], blocks, partial(self._on_restored, fetch, blocks))

    def _on_restored(self, fetch: FetchPrefix, blocks: list[int], count: int) -> None:
        pool, host = self._kv_cache.pool, self._kv_cache.host
        assert host
        for block, slot in zip(blocks, host.slots.match(fetch.hashes[:count]), strict=False):
            if key := host.slots.key_of(slot):
                pool.publish(block, *key)
        if self._restoring.pop(fetch.request_id, None):
            self._offer(fetch)
        pool.release(blocks)

    def _offer(self, fetch: FetchPrefix) -> None:
        if not (blocks := self._kv_cache.pool.match(fetch.hashes)):
            self._refuse(fetch, "it has no such block")
            return
        after = fetch.hashes[len(blocks) : len(blocks) + 1]
        has_more = any(pool.match(after) for pool in self._kv_cache.pools)

        def make_offer(lease: int, ticket: Ticket | None, seconds: float) -> Offer:
            indices = range(len(blocks))
            return Offer(fetch.request_id, lease, indices, 0, ticket, None, None, has_more, seconds)

        self._kv_sender.offer_blocks(
            fetch.request_id, fetch.receiver, fetch.transport, blocks, make_offer
        )

    def _refuse(self, fetch: FetchPrefix, reason: str) -> None:
        self._outbox.to_actor(fetch.receiver, Refused(fetch.request_id, reason))
