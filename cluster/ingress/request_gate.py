"""The launch's phase as an ingress replica knows it, and the requests that it has let in."""

import asyncio

from tandem.cluster.common.messages import Phase


class RequestGate:
    def __init__(self) -> None:
        self.phase: Phase | None = None  # until the controller has answered
        self.held = 0  # requests that wait for a pause to end
        self.unanswered = 0  # requests that were let in, and whose response has not begun
        self.responses = 0  # that have not been sent to their end, forwarded ones too
        self._has_changed = asyncio.Event()

    def set_phase(self, phase: Phase) -> None:
        if phase != self.phase:
            self.phase = phase
            self._has_changed.set()
            self._has_changed = asyncio.Event()

    async def wait_while(self, *phases: Phase | None) -> None:
        while self.phase in phases:
            await self._has_changed.wait()
