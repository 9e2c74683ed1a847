"""Times streamed completions from a server."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import aiohttp

Result = TypeVar("Result")


@dataclass(frozen=True)
class Stream:
    sent: float
    arrivals: list[float]  # of the chunks that had tokens
    cached_tokens: int = 0

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [after - before for before, after in pairwise(self.arrivals)]


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = f"{url}/v1/completions"

    async def stream(self, prompt: Sequence[int], tokens: int, temperature: float = 0) -> Stream:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": temperature}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        sent = time.perf_counter()
        async with self._session.post(self._url, json=body) as response:
            response.raise_for_status()
            *chunks, (_, last) = [
                (time.perf_counter(), line)
                async for line in response.content
                if line.startswith(b"data: {")
            ]
        usage = json.loads(last.removeprefix(b"data: "))["usage"]
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), tokens):
            raise RuntimeError(f"asked for {tokens} tokens after {len(prompt)}, and got {usage}")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Stream(sent, [when for when, _ in chunks], cached)


def with_client(url: str, work: Callable[[Client], Awaitable[Result]]) -> Result:
    async def run() -> Result:
        # uvicorn closes a connection after 5 idle seconds, and a request sent just then is lost.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
        async with aiohttp.ClientSession(connector=connector) as session:
            return await work(Client(session, url))

    return asyncio.run(run())


def time_streams(url: str, prompts: Sequence[Sequence[int]], output_tokens: int) -> float:
    """Returns the seconds that one greedy stream for each prompt takes, all at once."""

    async def run(client: Client) -> float:
        start = time.perf_counter()
        await asyncio.gather(*(client.stream(prompt, output_tokens) for prompt in prompts))
        return time.perf_counter() - start

    return with_client(url, run)
