"""The controller's view of one attention group that has loaded the model."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from tandem.cluster.common.clients import WorkerApi
from tandem.cluster.common.connection import (
    SILENCE_SECONDS,
    WorkerClient,
    await_reply,
    find_worker,
    run_until_lost,
)
from tandem.cluster.common.messages import TICK_SECONDS, ActorSnapshot
from tandem.core.messages import (
    OTHER_ROLE,
    ActorInfo,
    ControllerMessage,
    Drain,
    SwitchRole,
    group_id,
)
from tandem.engine.distributed.channel import RankLost


class PolledGroup:
    def __init__(self, worker: WorkerClient, snapshot: ActorSnapshot) -> None:
        self.worker = worker
        self.snapshot = snapshot
        self._reported = snapshot.status
        self._unconfirmed: Drain | SwitchRole | None = None  # a change that it has yet to report

    def send(self, message: ControllerMessage) -> None:
        """A change of state shows at once, or the next tick might pick another actor too."""
        status = self.snapshot.status
        if message == Drain() and self.snapshot.next_role:
            self._unconfirmed, status = Drain(), replace(status, state="draining")
        elif isinstance(message, SwitchRole) and self.snapshot.serves(OTHER_ROLE[message.role]):
            self._unconfirmed, status = message, replace(status, state="switching")
        elif isinstance(message, Drain | SwitchRole):
            return  # it was for the actor's other groups
        self.snapshot = replace(self.snapshot, status=status)
        self.worker.call(WorkerApi.deliver, None, [message])

    async def settle(self, version: int) -> None:
        info = await self.worker.call(WorkerApi.settle, version)
        self.snapshot = replace(self.snapshot, info=info)

    async def poll(self) -> NoReturn:
        """Raises when the worker is lost."""
        while True:
            status, old = await await_reply(self.worker.call(WorkerApi.status)), self._reported
            if self._unconfirmed and (old.role, old.state) == (status.role, status.state):
                # It is in a long step, or never heard.
                self.worker.call(WorkerApi.deliver, None, [self._unconfirmed])
            else:
                self.snapshot, self._reported = replace(self.snapshot, status=status), status
                self._unconfirmed = None
            await asyncio.sleep(TICK_SECONDS)


async def find_groups(
    actor: str, first: WorkerClient, info: ActorInfo, version: int, seconds: int = SILENCE_SECONDS
) -> list[PolledGroup]:
    """All those of an actor that has loaded, given its first. They settle on that version of the
    weights, which ends any update that an earlier controller left."""

    async def find(group: int) -> PolledGroup:
        if not (worker := await find_worker(group_id(actor, group)) if group else first):
            raise RankLost(f"attention group {group} of {actor} has died")
        own = await await_reply(worker.call(WorkerApi.settle, version), seconds)
        status = await await_reply(worker.call(WorkerApi.status), seconds)
        return PolledGroup(worker, ActorSnapshot(own, status))

    return await asyncio.gather(*map(find, range(info.layout.data)))


async def poll_until_lost(groups: Sequence[PolledGroup]) -> str:
    """Returns how the first of them was lost."""
    polls = [asyncio.create_task(run_until_lost(group.worker, group.poll())) for group in groups]
    try:
        ended, _ = await asyncio.wait(polls, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for poll in polls:
            poll.cancel()
    number = min(map(polls.index, ended))
    _, reason = polls[number].result()
    return f"attention group {number}: {reason}" if len(groups) > 1 else reason
