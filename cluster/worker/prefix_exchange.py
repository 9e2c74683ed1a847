"""A worker's exchange of cached blocks with its peers, which goes on whatever its role."""

import math
from collections.abc import Callable
from typing import assert_never

from tandem.core.messages import Endpoint, MigratePrefixes
from tandem.engine.engine import Engine
from tandem.kvtransfer.kv_sender import KVSender
from tandem.kvtransfer.messages import (
    Cancel,
    FetchPrefix,
    FindPrefix,
    OfferPrefixes,
    Outbox,
    PrefixFound,
    PrefixMessage,
)
from tandem.kvtransfer.peer_tier import PrefixPuller
from tandem.kvtransfer.prefix_migration import MAX_KEYS, MIGRATION_SECONDS, PrefixMigration
from tandem.kvtransfer.prefix_sender import PrefixSender
from tandem.kvtransfer.transports.base import Transfers


class PrefixExchange:
    def __init__(
        self,
        endpoint: Endpoint,
        engine: Engine,
        outbox: Outbox,
        transfers: Transfers,
        kv_sender: KVSender,
    ) -> None:
        self._kv_cache = engine.scheduler.kv_cache
        self._outbox = outbox
        self._clock: Callable[[], float] = kv_sender.clock
        self.puller = PrefixPuller(endpoint, engine, outbox, transfers, self._clock)
        self._sender = PrefixSender(self._kv_cache, outbox, kv_sender)
        self._incoming: dict[str, PrefixMigration] = {}  # by their offers' ids
        self._outgoing_id = f"{endpoint.id}-prefixes"
        self._target: str | None = None  # of our own prefixes, once they have been offered
        self._offered_until = -math.inf

    @property
    def is_idle(self) -> bool:
        is_offering = self._clock() < self._offered_until
        is_pulling = self.puller.pulls or self.puller.questions
        return self._sender.is_idle and not (is_pulling or self._incoming or is_offering)

    @property
    def has_prefixes_to_offer(self) -> bool:
        pools = self._kv_cache.pools
        return not self._target and any(pool.counts().cached for pool in pools)

    def handle(self, message: PrefixMessage | MigratePrefixes) -> None:
        match message:
            case FindPrefix():
                self._sender.find(message)
            case PrefixFound():
                self.puller.on_found(message)
            case FetchPrefix():
                self._sender.fetch(message)
            case OfferPrefixes(request_id):
                if request_id not in self._incoming:
                    migration = PrefixMigration(message, self._kv_cache, self._outbox, self.puller)
                    self._incoming[request_id] = migration
            case MigratePrefixes(target):
                if not self._target:
                    self._target, self._offered_until = target, self._clock() + MIGRATION_SECONDS
                    keys = tuple(self._kv_cache.keys_by_recency(MAX_KEYS))
                    offer = OfferPrefixes(self._outgoing_id, self.puller.endpoint, keys)
                    self._outbox.to_actor(target, offer)
            case _:
                assert_never(message)

    def cancel(self, cancel: Cancel) -> None:
        self._sender.cancel(cancel.request_id)
        if cancel.request_id == self._outgoing_id:
            self._offered_until = -math.inf

    def peer_lost(self, peer: str) -> None:
        self.puller.peer_lost(peer)
        if peer == self._target:
            self._offered_until = -math.inf

    def reset(self) -> None:
        """No block that is on its way from a peer may enter a cache that has just been emptied."""
        self.puller.give_up_all("the prefix cache was reset")
        for migration in self._incoming.values():
            migration.end()

    def step(self) -> bool:
        """Whether it waits for nothing but this actor's own saves."""
        self.puller.expire()
        self._sender.step()
        for migration in self._incoming.values():
            migration.step()
        self._incoming = {name: each for name, each in self._incoming.items() if not each.has_ended}
        waiting = [each for each in self._incoming.values() if not each.is_pulling]
        return bool(waiting or self._sender.without_room)
