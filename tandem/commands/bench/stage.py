"""A stage is the load at one rate. Requests go when they are due, even if others still run."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from tandem.commands.bench.client import Client, RequestOutcome
from tandem.commands.bench.workload import Prompt, Rate


@dataclass(frozen=True)
class Arrival:
    seconds: float  # from the stage's start
    prompt: Prompt
    output_tokens: int


@dataclass
class Stage:
    """Updated as requests run, so that the progress line and a Ctrl-C can report on it."""

    rate: Rate
    planned: int
    began: float = field(default_factory=time.perf_counter)
    seconds: float = 0
    outcomes: list[RequestOutcome] = field(default_factory=list)  # in the order sent
    ended: int = 0
    failed: int = 0

    @property
    def label(self) -> str:
        return self.rate if self.rate == "trace" else f"{self.rate:g}"


async def run_stage(stage: Stage, client: Client, arrivals: Iterable[Arrival]) -> None:
    """`arrivals` is read one ahead, since all the prompts of a long trace would not fit memory."""
    slots = asyncio.Semaphore(client.flags.concurrency or stage.planned)

    async def send(body: bytes, due: float, tokens: int) -> None:
        stage.outcomes.append(outcome := RequestOutcome(due, time.perf_counter(), tokens))
        await client.send(body, outcome)
        stage.ended += 1
        stage.failed += outcome.error is not None
        slots.release()

    stage.began = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as tasks:
            for arrival in arrivals:
                body = client.body(arrival.prompt, arrival.output_tokens)
                due = stage.began + arrival.seconds
                await asyncio.sleep(due - time.perf_counter())
                await slots.acquire()
                tasks.create_task(send(body, due, arrival.output_tokens))
                await asyncio.sleep(0)  # lets the request go out before the next prompt is made
    finally:
        stage.seconds = time.perf_counter() - stage.began
