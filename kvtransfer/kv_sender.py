"""The sending side of a transfer, for a prompt's blocks and for a running request's alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tandem.core.messages import IngressSender, PeerLost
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
    Refused,
    StillWaiting,
)
from tandem.kvtransfer.transports.base import Transfers


@dataclass(eq=False)
class SendJob:
    order: Fetch
    sequence: Sequence
    offered: int  # blocks that the reader has, or has been offered
    cancelled: bool = False


class KVSender:
    """An actor has one for all its life, so that no lease's number is used twice."""

    def __init__(
        self,
        engine: Engine,
        mailbox: IngressSender,
        transfers: Transfers,
        clock: Callable[[], float],
    ) -> None:
        self._engine = engine
        self._mailbox = mailbox
        self._transfers = transfers
        self.jobs: dict[str, SendJob] = {}  # by the reader's request id, until their last offer
        self.leases = Leases(engine.scheduler.pool, clock)

    @property
    def is_idle(self) -> bool:
        return not self.jobs and not self.leases.open

    def open(self, order: Fetch, sequence: Sequence) -> SendJob:
        job = self.jobs[order.request.id] = SendJob(order, sequence, order.has_blocks)
        return job

    def refuse(self, order: Fetch, reason: str) -> None:
        self._cancel(order.request.id)
        self._mailbox.to_actor(order.reader, Refused(order.request.id, reason))

    def handle(self, message: Confirm | Cancel | StillWaiting | PeerLost) -> list[SendJob]:
        """Returns the jobs that have lost their reader."""
        match message:
            case Confirm(request_id, lease, reader):
                self._mailbox.to_actor(
                    reader, Confirmed(request_id, lease, self.leases.settle(lease))
                )
            case Cancel(request_id):
                return self._cancel(request_id)
            case StillWaiting(request_ids, reader):
                leased = {lease.request_id for lease in self.leases.open.values()}
                for request_id in request_ids:
                    if request_id not in self.jobs and request_id not in leased:
                        self._mailbox.to_actor(reader, Refused(request_id, "it is not known there"))
            case PeerLost(peer):
                self.leases.revoke(lambda lease: lease.reader == peer)
                orphans = [i for i, job in self.jobs.items() if job.order.reader == peer]
                return [job for request_id in orphans for job in self._cancel(request_id)]
        return []

    def offer_full_blocks(self, job: SendJob, tokens: int) -> int | None:
        """Those among the first so many tokens. Returns the lease, if any block was new."""
        size = self._engine.scheduler.limits.block_size
        full = tokens // size
        return self._offer(job, full, full * size, None) if full > job.offered else None

    def hand_off(self, job: SendJob, finish_reason: FinishReason | None) -> None:
        """Offers the rest, and the record. No step may write to the sequence any more."""
        sequence = job.sequence
        request = replace(job.order.request, tokens=tuple(sequence.tokens))
        made = sequence.latest(len(request.tokens) - len(job.order.request.tokens), finish_reason)
        record = HandoffRecord(self._engine.fingerprint, request, made)
        # A request that has finished already has no use for its last blocks.
        filled = self._engine.scheduler.limits.blocks_for(sequence.computed)
        self._offer(job, job.offered if finish_reason else filled, sequence.computed, record)
        del self.jobs[request.id]

    def _offer(self, job: SendJob, end: int, computed: int, record: HandoffRecord | None) -> int:
        order, places = job.order, range(job.offered, end)
        blocks = job.sequence.blocks[job.offered : end]
        job.offered = end
        ticket: object = None

        def export() -> None:
            nonlocal ticket
            try:
                ticket = self._transfers.named(order.transport).export(blocks) if blocks else None
                packed = record.pack() if record else None
                reply: object = Offer(order.request.id, lease, places, computed, ticket, packed)
            except Exception as error:  # the reader must hear something, or it would wait
                reply = Refused(order.request.id, f"the export failed: {error}")
            self._mailbox.to_actor(order.reader, reply)

        def release() -> None:
            if ticket is not None:
                self._transfers.named(order.transport).release(ticket)

        def on_end() -> None:
            # Jobs run in order, so the release follows the export however soon the lease ends.
            if self._transfers.keeps_copies(order.transport):
                self._transfers.in_background(release)

        lease = self.leases.grant(order.request.id, order.reader, blocks, on_end)
        self._transfers.in_background(export)
        return lease

    def _cancel(self, request_id: str) -> list[SendJob]:
        self.leases.revoke(lambda lease: lease.request_id == request_id)
        if job := self.jobs.pop(request_id, None):
            job.cancelled = True
            return [job]
        return []
