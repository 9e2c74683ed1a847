"""The sending side of a KV transfer, in a hand-off and in a migration alike."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import assert_never

from tandem.core.messages import PeerLost
from tandem.core.request import FinishReason
from tandem.engine.engine import Engine
from tandem.engine.sequence import Sequence
from tandem.kvtransfer.handoff_record import HandoffRecord
from tandem.kvtransfer.leases import Leases
from tandem.kvtransfer.messages import (
    Cancel,
    Confirm,
    Confirmed,
    Fetch,
    Offer,
    Outbox,
    Refused,
    StillWaiting,
)
from tandem.kvtransfer.tickets import Ticket
from tandem.kvtransfer.transports.base import Transfers


@dataclass(eq=False)
class SendJob:
    fetch: Fetch
    sequence: Sequence
    offered: int  # blocks that the receiver has, or has been offered
    cancelled: bool = False
    scheduled_at: float | None = None  # on a prefill actor


class KVSender:
    """An actor has one for all its life, so that no lease's number is used twice."""

    def __init__(
        self,
        engine: Engine,
        outbox: Outbox,
        transfers: Transfers,
        clock: Callable[[], float],
    ) -> None:
        self.clock = clock
        self._engine = engine
        self._outbox = outbox
        self._transfers = transfers
        self.jobs: dict[str, SendJob] = {}  # by the receiver's request id, until their last offer
        self.leases = Leases(engine.scheduler.pool, clock)

    @property
    def is_idle(self) -> bool:
        return not self.jobs and not self.leases.open

    def open(self, fetch: Fetch, sequence: Sequence) -> SendJob:
        job = self.jobs[fetch.request.id] = SendJob(fetch, sequence, fetch.has_blocks)
        return job

    def refuse(self, fetch: Fetch, reason: str) -> None:
        self._cancel(fetch.request.id)
        self._outbox.to_actor(fetch.receiver, Refused(fetch.request.id, reason))

    def handle(self, message: Confirm | Cancel | StillWaiting | PeerLost) -> list[SendJob]:
        """Returns the jobs that have lost their receiver."""
        match message:
            case Confirm(request_id, lease, receiver):
                self._outbox.to_actor(
                    receiver, Confirmed(request_id, lease, self.leases.settle(lease))
                )
            case Cancel(request_id):
                return self._cancel(request_id)
            case StillWaiting(request_ids, receiver):
                leased = {lease.request_id for lease in self.leases.open.values()}
                for request_id in request_ids:
                    if request_id not in self.jobs and request_id not in leased:
                        self._outbox.to_actor(
                            receiver, Refused(request_id, "it is not known there")
                        )
            case PeerLost(peer):
                self.leases.revoke(lambda lease: lease.receiver == peer)
                orphans = [i for i, job in self.jobs.items() if job.fetch.receiver == peer]
                return [job for request_id in orphans for job in self._cancel(request_id)]
            case _:
                assert_never(message)
        return []

    def offer_full_blocks(self, job: SendJob, tokens: int) -> int | None:
        """Offers the full blocks of the first so many tokens. Returns the lease, if any is new."""
        size = self._engine.scheduler.limits.block_size
        full = tokens // size
        return self._offer(job, full, full * size) if full > job.offered else None

    def hand_off(self, job: SendJob, finish_reason: FinishReason | None) -> None:
        """Offers the rest, and the record. No step may write to the sequence any more."""
        sequence = job.sequence
        request = replace(job.fetch.request, tokens=tuple(sequence.tokens))
        generated = sequence.latest(
            len(request.tokens) - len(job.fetch.request.tokens), finish_reason
        )
        record = HandoffRecord(self._engine.fingerprint, request, generated)
        # A request that has finished already has no use for its last blocks.
        filled = self._engine.scheduler.limits.blocks_for(sequence.computed)
        self._offer(job, job.offered if finish_reason else filled, sequence.computed, record)
        del self.jobs[request.id]

    def offer_blocks(
        self,
        request_id: str,
        receiver: str,
        transport: str,
        blocks: list[int],
        make_offer: Callable[[int, Ticket | None, float], Offer],
    ) -> int:
        """Returns their lease. Another thread exports them, and then calls `make_offer` with the
        lease, their ticket and the seconds that it took."""
        ticket: Ticket | None = None

        def export() -> None:
            nonlocal ticket
            try:
                began = time.perf_counter()
                ticket = self._transfers.named(transport).export(blocks) if blocks else None
                reply: Offer | Refused = make_offer(lease, ticket, time.perf_counter() - began)
            except Exception as error:  # the receiver must hear something, or it would wait
                reply = Refused(request_id, f"the export failed: {error}")
            self._outbox.to_actor(receiver, reply)

        def release() -> None:
            if ticket is not None:
                self._transfers.named(transport).release(ticket)

        def on_end() -> None:
            # Jobs run in order, so the release follows the export however soon the lease ends.
            if self._transfers.keeps_copies(transport):
                self._transfers.in_background(release)

        lease = self.leases.grant(request_id, receiver, blocks, on_end)
        self._transfers.in_background(export)
        return lease

    def _offer(
        self, job: SendJob, end: int, computed: int, record: HandoffRecord | None = None
    ) -> int:
        fetch, indices = job.fetch, range(job.offered, end)
        is_last = record is not None and not record.generated.finish_reason
        wanted = fetch.wanted or (fetch.has_blocks,)
        spans, blocks = self._engine.scheduler.kv_cache.send(job.sequence, wanted, indices, is_last)
        job.offered = end
        seconds = None if job.scheduled_at is None else self.clock() - job.scheduled_at

        def make_offer(lease: int, ticket: Ticket | None, _: float) -> Offer:
            packed = record.pack() if record else None
            return Offer(
                fetch.request.id, lease, indices, computed, ticket, packed, seconds, spans=spans
            )

        return self.offer_blocks(
            fetch.request.id, fetch.receiver, fetch.transport, blocks, make_offer
        )

    def _cancel(self, request_id: str) -> list[SendJob]:
        self.leases.revoke(lambda lease: lease.request_id == request_id)
        if job := self.jobs.pop(request_id, None):
            job.cancelled = True
            return [job]
        return []
