"""Migrating running requests to other decode actors.

This actor asks a request's ingress to move it. The ingress submits it again elsewhere, and that
actor fetches it from here as it would from a prefill actor. The full blocks go while the request
still runs, and it pauses only for the tail.
"""

import math
from collections.abc import Iterator

from tandem.core.messages import MigrateRequests, MigrationRequest
from tandem.decode_actor.active_requests import ActiveRequests
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.engine.sequence import Sequence, SequenceStatus
from tandem.kvtransfer.kv_sender import KVSender, SendJob
from tandem.kvtransfer.messages import Fetch

_MIN_TOKENS_LEFT = 32  # a request that is nearer to its end is not worth moving


class Migrations:
    def __init__(self, scheduler: Scheduler, kv_sender: KVSender, requests: ActiveRequests) -> None:
        self._scheduler = scheduler
        self._kv_sender = kv_sender
        self._requests = requests
        self._copying: dict[SendJob, int | None] = {}  # with the lease of their full blocks
        self._pausing: list[SendJob] = []  # until their steps in flight have ended

    def request(self, message: MigrateRequests) -> None:
        """Asks the ingresses to submit the chosen requests elsewhere."""
        self._requests.request_migrations(self._choose(message))

    def fetch(self, fetch: Fetch) -> None:
        if fetch.request.id in self._kv_sender.jobs:
            return  # a repeat
        sequence, known = self._requests.get(fetch.continues or ""), fetch.request.tokens
        if not sequence or not self._can_migrate(sequence):
            self._kv_sender.refuse(fetch, "it does not run there")
        elif tuple(sequence.tokens[: len(known)]) != known:
            self._kv_sender.refuse(fetch, "it has other tokens there")
        else:
            job = self._kv_sender.open(fetch, sequence)
            self._copying[job] = self._kv_sender.offer_full_blocks(job, len(known) - 1)

    def step(self) -> None:
        leases = self._kv_sender.leases.open
        for job in [job for job, lease in self._copying.items() if lease not in leases]:
            del self._copying[job]
            if job.cancelled:
                continue
            if self._can_migrate(job.sequence):
                self._scheduler.suspend(job.sequence)
                self._pausing.append(job)
            else:
                self._kv_sender.refuse(job.fetch, "it does not run there any more")
        for job in [job for job in self._pausing if not job.sequence.pins]:
            self._pausing.remove(job)
            self._hand_off(job)

    def _hand_off(self, job: SendJob) -> None:
        sequence = job.sequence
        if sequence.status is SequenceStatus.DONE:
            self._kv_sender.refuse(job.fetch, "it has ended")
        elif job.cancelled:
            self._requests.drop(sequence)
        else:
            self._kv_sender.hand_off(job, None)
            self._requests.drop(sequence)

    def _choose(self, message: MigrateRequests) -> Iterator[MigrationRequest]:
        """First those that wait, which have nothing to copy. Of each kind, the latest first."""
        room = math.inf if message.blocks is None else message.blocks
        waiting = [
            s for s in self._requests.values() if s.status is SequenceStatus.WAITING and s.confirmed
        ]
        running = [s for s in self._scheduler.running if self._can_migrate(s)]
        for sequence in reversed(running + waiting):
            blocks = self._scheduler.kv_cache.groups.blocks_held(len(sequence.tokens))
            is_running = sequence.status is SequenceStatus.RUNNING
            nearly_done = sequence.request.max_length - len(sequence.tokens) < _MIN_TOKENS_LEFT
            if blocks <= room and not (is_running and nearly_done and message.blocks is not None):
                room -= blocks
                yield MigrationRequest(sequence.request.id, message.target, is_running)

    def _can_migrate(self, sequence: Sequence) -> bool:
        return (
            sequence.status is SequenceStatus.RUNNING
            and sequence.confirmed
            and sequence.computed == len(sequence.tokens) - 1
            and not sequence.state.source  # which a step may not have copied yet
            and sequence is not self._scheduler.solo
        )
