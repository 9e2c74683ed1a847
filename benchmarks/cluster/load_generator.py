"""Keeps a cluster busy, checks every answer, and reads /cluster and /metrics."""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tandem import LLM, SamplingParams


@dataclass(frozen=True)
class Case:
    body: dict[str, Any]
    answer: list[tuple[int, float]]  # tokens and logprobs


def make_cases(folder: str, device: str, lengths: Sequence[tuple[int, int]]) -> list[Case]:
    """Seeded requests of these prompt and output lengths, with a lone engine's answers."""
    rng = random.Random(0)
    prompts = [rng.choices(range(1024), k=prompt) for prompt, _ in lengths]
    fields = [{"seed": i, "max_tokens": n, "ignore_eos": True} for i, (_, n) in enumerate(lengths)]
    llm = LLM(folder, load_format="dummy", device=device, deterministic=True, num_blocks=4096)
    results = llm.generate(prompts, [SamplingParams.model_validate(each) for each in fields])
    outputs = [result.outputs[0] for result in results]
    return [
        Case(each | {"prompt": prompt}, list(zip(o.token_ids, o.token_logprobs, strict=True)))
        for prompt, each, o in zip(prompts, fields, outputs, strict=True)
    ]


class LoadGenerator:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.outcomes: Counter[str] = Counter()
        self.tokens = 0
        self.longest_pause = 0.0  # seconds, within a stream that had begun
        self._session = session
        self._url = url
        self._is_running = True

    @classmethod
    @asynccontextmanager
    async def connect(cls, url: str) -> AsyncIterator["LoadGenerator"]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=180)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            yield cls(session, url)

    @asynccontextmanager
    async def running(
        self, cases: Sequence[Case], clients: int, hang_up_share: float = 0
    ) -> AsyncIterator[None]:
        """Each client sends one request after another, and finishes its last after the `with`."""
        async with asyncio.TaskGroup() as tasks:
            for seed in range(clients):
                tasks.create_task(self._run_client(cases, random.Random(seed), hang_up_share))
            yield
            self._is_running = False

    async def actors(self) -> list[dict[str, Any]]:
        async with self._session.get(f"{self._url}/cluster") as response:
            return (await response.json())["actors"]

    async def drain(self, actor: str) -> None:
        async with self._session.post(f"{self._url}/cluster/actors/{actor}/drain") as response:
            response.raise_for_status()

    async def counters(self) -> Counter[tuple[str, str]]:
        """Every counter of /metrics, by its name and its `actor` or `kind` label."""
        async with self._session.get(f"{self._url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        counts: Counter[tuple[str, str]] = Counter()
        for sample in (
            s for family in families if family.type == "counter" for s in family.samples
        ):
            name = sample.name.removeprefix("tandem:").removesuffix("_total")
            counts[name, sample.labels.get("actor") or sample.labels.get("kind", "")] += int(
                sample.value
            )
        return counts

    async def leaked_blocks(self) -> int:
        """The blocks still in use after traffic has stopped and the actors have reported."""
        await asyncio.sleep(2)
        return sum(actor["blocks"]["used"] for actor in await self.actors())

    async def _run_client(
        self, cases: Sequence[Case], rng: random.Random, hang_up_share: float
    ) -> None:
        while self._is_running:
            case = rng.choice(cases)
            hang_up_at = rng.randint(1, len(case.answer)) if rng.random() < hang_up_share else None
            try:
                received = await self._stream(case, hang_up_at)
            except (aiohttp.ClientError, TimeoutError) as error:
                print(f"a stream was lost: {error!r}", file=sys.stderr)
                self.outcomes["lost"] += 1
                continue
            if received != case.answer[: len(received) if hang_up_at else None]:
                self.outcomes["wrong"] += 1
            else:
                self.outcomes["hung up" if hang_up_at else "right"] += 1

    async def _stream(self, case: Case, hang_up_at: int | None) -> list[tuple[int, float]]:
        body = case.body | {"stream": True, "logprobs": 0, "return_token_ids": True}
        received: list[tuple[int, float]] = []
        async with self._session.post(f"{self._url}/v1/completions", json=body) as response:
            response.raise_for_status()
            last = time.monotonic()
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                    raise aiohttp.ClientError(event["error"]["message"])
                [choice] = event["choices"]
                received += zip(
                    choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True
                )
                self.tokens += len(choice["token_ids"])
                self.longest_pause = max(self.longest_pause, time.monotonic() - last)
                last = time.monotonic()
                if hang_up_at and len(received) >= hang_up_at:
                    response.close()
                    break
        return received


def sum_counter(counters: Counter[tuple[str, str]], name: str) -> int:
    return sum(count for (counter_name, _), count in counters.items() if counter_name == name)
