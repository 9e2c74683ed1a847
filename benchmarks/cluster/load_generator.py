"""Clients that keep a cluster busy and check every answer, and what /cluster and /metrics say."""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tandem import LLM, SamplingParams

# So small that an actor is replaced in seconds, and that a CPU carries many streams.
SMALL = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
}


@contextmanager
def model_folder(config: dict[str, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        yield folder


def serve_command(folder: str, flags: str) -> list[str]:
    return [sys.executable, "-m", "tandem", "serve", folder, "--load-format=dummy", *flags.split()]


@dataclass(frozen=True)
class Case:
    body: dict[str, Any]
    answer: list[tuple[int, float]]  # tokens and logprobs


def make_cases(folder: str, device: str, lengths: Sequence[tuple[int, int]]) -> list[Case]:
    """Seeded requests of these prompt and output lengths, with one undisturbed engine's answers."""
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


class Crowd:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.outcomes: Counter[str] = Counter()
        self.tokens = 0
        self.longest_wait = 0.0  # of a stream that had begun
        self._session = session
        self._url = url
        self._goes_on = True

    @classmethod
    @asynccontextmanager
    async def at(cls, url: str) -> AsyncIterator["Crowd"]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=180)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            yield cls(session, url)

    @asynccontextmanager
    async def asking(
        self, cases: Sequence[Case], clients: int, hang_up_share: float = 0
    ) -> AsyncIterator[None]:
        """Each client sends one request after another, and finishes its last after the block."""
        async with asyncio.TaskGroup() as tasks:
            for seed in range(clients):
                tasks.create_task(self._client(cases, random.Random(seed), hang_up_share))
            yield
            self._goes_on = False

    async def actors(self) -> list[dict[str, Any]]:
        async with self._session.get(f"{self._url}/cluster") as response:
            return (await response.json())["actors"]

    async def drain(self, actor: str) -> None:
        async with self._session.post(f"{self._url}/cluster/actors/{actor}/drain") as response:
            response.raise_for_status()

    async def counters(self) -> Counter[tuple[str, str]]:
        """By name, and by actor or kind."""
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

    async def blocks_left(self) -> int:
        """In use once traffic has stopped, and a report has had time to come."""
        await asyncio.sleep(2)
        return sum(actor["blocks"]["used"] for actor in await self.actors())

    async def _client(self, cases: Sequence[Case], rng: random.Random, hang_ups: float) -> None:
        while self._goes_on:
            case = rng.choice(cases)
            wanted = rng.randint(1, len(case.answer)) if rng.random() < hang_ups else None
            try:
                got = await self._stream(case, wanted)
            except (aiohttp.ClientError, TimeoutError) as error:
                print(f"a stream was lost: {error!r}", file=sys.stderr)
                self.outcomes["lost"] += 1
                continue
            if got != case.answer[: len(got) if wanted else None]:
                self.outcomes["wrong"] += 1
            else:
                self.outcomes["hung up" if wanted else "right"] += 1

    async def _stream(self, case: Case, hang_up_at: int | None) -> list[tuple[int, float]]:
        body = case.body | {"stream": True, "logprobs": 0, "return_token_ids": True}
        got: list[tuple[int, float]] = []
        async with self._session.post(f"{self._url}/v1/completions", json=body) as response:
            response.raise_for_status()
            last = time.monotonic()
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                    raise aiohttp.ClientError(event["error"]["message"])
                [choice] = event["choices"]
                got += zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
                self.tokens += len(choice["token_ids"])
                self.longest_wait = max(self.longest_wait, time.monotonic() - last)
                last = time.monotonic()
                if hang_up_at and len(got) >= hang_up_at:
                    response.close()
                    break
        return got


def total(counters: Counter[tuple[str, str]], name: str) -> int:
    return sum(count for (its_name, _), count in counters.items() if its_name == name)
