"""Runs prompts for decode actors, and offers each chunk's blocks while the next one computes."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from tandem.core.messages import ActorReport, PeerLost, Post, Tokens
from tandem.engine.engine import Engine, send_tokens
from tandem.engine.sequence import Phase, Sequence
from tandem.kvtransfer.leases import Leases
from tandem.kvtransfer.messages import Cancel, Confirm, Confirmed, Offer, Prefill, Refused
from tandem.kvtransfer.record import HandoffRecord
from tandem.kvtransfer.transport import Transfers

logger = logging.getLogger(__name__)


@dataclass
class _Job:
    order: Prefill
    sequence: Sequence
    offered: int  # blocks that the decode actor has, or has been offered


class PrefillRole:
    def __init__(
        self,
        engine: Engine,
        post: Post,
        transfers: Transfers,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._scheduler.admission_ratio = 1.0  # nothing grows here
        self._post = post
        self._transfers = transfers
        self._jobs: dict[str, _Job] = {}
        self._admitted: dict[str, _Job] = {}  # each pins its sequence until its last offer
        self.leases = Leases(engine.scheduler.pool, clock)

    def handle(self, message: object) -> None:
        match message:
            case Prefill(request=request):
                sequence = self._scheduler.add(request, prefill_only=True)
                self._jobs[request.id] = _Job(message, sequence, message.has_blocks)
            case Confirm(request_id, lease, decode):
                self._post.to_actor(decode, Confirmed(request_id, lease, self.leases.settle(lease)))
            case Cancel(request_id):
                self._end(request_id)
                self.leases.revoke(lambda lease: lease.request_id == request_id)
            case PeerLost(peer):
                for request_id in [i for i, job in self._jobs.items() if job.order.decode == peer]:
                    self._end(request_id)
                self.leases.revoke(lambda lease: lease.reader == peer)
            case _:
                logger.warning("a prefill actor has no use for %s", type(message).__name__)

    def step(self) -> bool:
        self.leases.expire()
        for sequence in self._scheduler.admit():
            self._admitted[sequence.request.id] = self._jobs[sequence.request.id]
            self._scheduler.pin(sequence)
            self._scheduler.start(sequence)
        made = self._engine.step()
        send_tokens(self._post, made or [])
        for _, tokens in made or []:
            self._hand_off(self._jobs[tokens.request_id], tokens)
        block_size = self._scheduler.limits.block_size
        for job in self._admitted.values():
            if (full := job.sequence.computed // block_size) > job.offered:
                self._offer(job, full, full * block_size, None)
        return made is not None

    def report(self) -> ActorReport:
        return self._engine.report({})

    def _hand_off(self, job: _Job, first: Tokens) -> None:
        sequence = job.sequence
        assert sequence.phase is Phase.DONE
        record = HandoffRecord(
            self._engine.fingerprint,
            replace(sequence.request, tokens=tuple(sequence.tokens)),
            tuple(first.logprobs),
            first.finish_reason,
        )
        # A request that has finished already has no use for its last blocks.
        filled = self._scheduler.limits.blocks_for(sequence.computed)
        self._offer(job, job.offered if first.finish_reason else filled, sequence.computed, record)
        self._end(first.request_id)

    def _offer(self, job: _Job, end: int, computed: int, record: HandoffRecord | None) -> None:
        order, places = job.order, range(job.offered, end)
        blocks = job.sequence.blocks[job.offered : end]
        lease = self.leases.grant(order.request.id, order.decode, blocks)
        job.offered = end

        def export() -> None:
            try:
                ticket = self._transfers.named(order.transport).export(blocks) if blocks else None
                packed = record.pack() if record else None
                reply: object = Offer(order.request.id, lease, places, computed, ticket, packed)
            except Exception as error:  # the decode actor must hear something, or it would wait
                reply = Refused(order.request.id, f"the export failed: {error}")
            self._post.to_actor(order.decode, reply)

        self._transfers.in_background(export)

    def _end(self, request_id: str) -> None:
        if job := self._jobs.pop(request_id, None):
            self._scheduler.end(job.sequence)
            if self._admitted.pop(request_id, None):
                self._scheduler.unpin(job.sequence)
