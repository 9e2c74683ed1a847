"""A worker's logic: an engine, and the role that it has for now. No threads, sockets or Ray."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from tandem.cluster.common.messages import WorkerMessage
from tandem.cluster.worker.prefix_exchange import PrefixExchange
from tandem.core.fingerprint import WeightDigests
from tandem.core.messages import (
    OTHER_ROLE,
    Abort,
    ActorState,
    ActorStatus,
    Drain,
    Endpoint,
    MigratePrefixes,
    MigrateRequests,
    PeerLost,
    ResetCache,
    RoleName,
    SetHeadroom,
    StepMessage,
    Submit,
    SwitchRole,
)
from tandem.core.request import Request
from tandem.decode_actor.role import DecodeRole
from tandem.engine.engine import Engine
from tandem.kvtransfer.kv_sender import KVSender
from tandem.kvtransfer.messages import (
    Cancel,
    Confirmed,
    Fetch,
    FetchPrefix,
    FindPrefix,
    Offer,
    OfferPrefixes,
    Outbox,
    PrefixCopied,
    PrefixFound,
    Refused,
)
from tandem.kvtransfer.transports.base import Transfers
from tandem.prefill_actor.role import PrefillRole

_RESEND_SECONDS = 1.0
_MIGRATE_SECONDS = 0.25  # a request that found no room elsewhere is offered again

Amount = TypeVar("Amount", int, float)


class WorkerCore:
    def __init__(
        self,
        endpoint: Endpoint,
        role: RoleName,
        engine: Engine,
        outbox: Outbox,
        transfers: Transfers,
        min_remote_prefill: int,
        clock: Callable[[], float],
    ) -> None:
        self.role = role
        self.state: ActorState = "serving"
        self.weight_version = 0
        self.is_paused = False  # for new weights, or asleep
        self._outbox = outbox
        self.kv_sender = KVSender(engine, outbox, transfers, clock)
        self._engine = engine
        self._transfers = transfers
        self._clock = clock
        self.prefixes = PrefixExchange(endpoint, engine, outbox, transfers, self.kv_sender)
        puller = self.prefixes.puller
        self._prefill = PrefillRole(engine, outbox, self.kv_sender, puller)
        self._decode = DecodeRole(
            endpoint.id, engine, outbox, transfers, self.kv_sender, min_remote_prefill, puller
        )
        self._cache_resets = 0
        self._busy_seconds = 0.0
        self._busy_since: float | None = None
        self._resent_at = self._migrated_at = -math.inf

    def handle(self, message: WorkerMessage | PeerLost) -> None:
        match message:
            case Submit(request) if message.weight_version < self.weight_version or self._lacks(
                request
            ):
                self._outbox.to_ingress(request.ingress, StepMessage(outdated=(request.id,)))
            case Fetch() if self._lacks(message.request):
                self.kv_sender.refuse(message, "it has no such weights or adapter now")
            case FetchPrefix() if self.is_paused:
                self._outbox.to_actor(message.receiver, Refused(message.request_id, "it is paused"))
            case OfferPrefixes() if self.is_paused:
                self._outbox.to_actor(message.sender.id, Cancel(message.request_id))
            case SetHeadroom(tokens):
                self._engine.scheduler.watermark.headroom = tokens
            case SwitchRole(role):
                if self.state == "serving" and role != self.role:
                    self.state = "switching"
            case Drain():
                self.state = "draining"
            case ResetCache():
                self._reset_caches()
                self._cache_resets += 1
            case FindPrefix() | PrefixFound() | FetchPrefix() | OfferPrefixes() | MigratePrefixes():
                self.prefixes.handle(message)
            case PrefixCopied():
                self.prefixes.puller.handle(message)
            case Offer() | Confirmed() | Refused() if self.prefixes.puller.awaits(message):
                self.prefixes.puller.handle(message)
            case Cancel():
                self.prefixes.cancel(message)
                self._role().handle(message)
            case PeerLost(peer):
                self._role().handle(message)
                self.prefixes.peer_lost(peer)
                self.disconnect(peer)
            case _:
                self._role().handle(message)

    def disconnect(self, peer: str) -> None:
        for transport in self._transfers.transports:
            transport.disconnect(peer)

    def pause(self) -> None:
        """Ends all its work. An ingress that knows of the pause has ended its requests already."""
        self.is_paused, sender = True, self.kv_sender
        for request in [sequence.request for sequence in self._decode.requests.values()]:
            self._decode.handle(Abort(request.id))
            self._outbox.to_ingress(request.ingress, StepMessage(outdated=(request.id,)))
        for name in [*sender.jobs, *(lease.request_id for lease in sender.leases.open.values())]:
            self.handle(Cancel(name))
        self._reset_caches()

    def adopt_weights(self, digests: WeightDigests) -> None:
        engine, puller = self._engine, self.prefixes.puller
        engine.fingerprint = engine.fingerprint.with_weights(digests)
        puller.endpoint = replace(puller.endpoint, fingerprint=engine.fingerprint)

    @property
    def is_idle(self) -> bool:
        host = self._engine.scheduler.kv_cache.host
        return self._is_empty() and not (host and host.is_copying)

    def step(self) -> bool:
        """Does some work. False means that there is none until a message or the clock brings it."""
        now = self._clock()
        if now - self._resent_at >= _RESEND_SECONDS:
            self._resent_at = now
            self._decode.resend()
        if self.state != "serving" and now - self._migrated_at >= _MIGRATE_SECONDS:
            self._migrated_at = now
            self._role().handle(MigrateRequests())
        scheduler = self._engine.scheduler  # with no request, it steps only for its peers
        has_own_work = not self._engine.peers or scheduler.admitted or len(scheduler.waiting)
        busy = self.prefixes.step() | self._role().step()
        self._engine.adapters.remove_unused()
        if self._busy_since is not None:
            self._busy_seconds += now - self._busy_since
        self._busy_since = now if busy and has_own_work else None
        if self.state == "switching" and self._is_empty():
            self.role, self.state = OTHER_ROLE[self.role], "serving"
        return busy

    def status(self) -> ActorStatus:
        is_drained = self.state == "draining" and self._is_empty()
        receiver, puller = self._decode.kv_receiver, self.prefixes.puller
        report = self._engine.report(
            _add(receiver.bytes_received, puller.bytes_received),
            _add(receiver.seconds_copying, puller.seconds_copying),
        )
        return ActorStatus(
            self.role,
            "drained" if is_drained else self.state,
            report,
            self._busy_seconds,
            self._cache_resets,
            has_prefixes=is_drained and self.prefixes.has_prefixes_to_offer,
        )

    def _lacks(self, request: Request) -> bool:
        """Whether it cannot run the request now."""
        adapter = request.adapter
        return self.is_paused or bool(adapter and adapter not in self._engine.adapters.digests)

    def _reset_caches(self) -> None:
        self._engine.scheduler.reset_caches()
        self.prefixes.reset()

    def _role(self) -> PrefillRole | DecodeRole:
        return self._prefill if self.role == "prefill" else self._decode

    def _is_empty(self) -> bool:
        scheduler = self._engine.scheduler
        is_idle = self.kv_sender.is_idle and self.prefixes.is_idle and not scheduler.kv_cache.saving
        return is_idle and not (scheduler.admitted or self._decode.requests)


def _add(by_transport: Mapping[str, Amount], more: Mapping[str, Amount]) -> dict[str, Amount]:
    return {name: amount + more.get(name, 0) for name, amount in by_transport.items()}
