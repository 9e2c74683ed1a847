"""`tandem status`: the actors of a running cluster, and its controller's latest decisions."""

import asyncio
import json
from collections.abc import Sequence
from datetime import datetime

from pydantic import BaseModel, ValidationError
from rich.table import Table

from tandem.commands.remote_server import Remote, error_message
from tandem.commands.terminal import plain_console, printable, table_of
from tandem.core.block_counts import BlockCounts
from tandem.core.errors import TandemError

_DECISIONS_SHOWN = 10


class _Actor(BaseModel):
    id: str
    role: str
    state: str
    node: str
    running: int
    waiting: int
    blocks: BlockCounts


class _Decision(BaseModel):
    time: datetime
    kind: str
    actor: str
    reason: str


class _Cluster(BaseModel):
    state: str | None = None
    actors: list[_Actor]
    decisions: list[_Decision] = []

    @property
    def sleep(self) -> str | None:
        return None if self.state in (None, "awake") else str(self.state).replace("_", " ")

    def serving(self, role: str) -> int:
        return sum((actor.role, actor.state) == (role, "serving") for actor in self.actors)


def show_status(url: str, key: str | None, as_json: bool) -> None:
    """A cluster that cannot serve is shown too, before the error. Sleep is no error."""
    remote = Remote.at(url, key)
    cluster, body = _fetch(remote)
    if as_json:
        print(json.dumps(json.loads(body), indent=2))
    else:
        console = plain_console()
        prefill, decode = cluster.serving("prefill"), cluster.serving("decode")
        summary = printable(cluster.sleep or f"{prefill} prefill and {decode} decode serving")
        console.print(f"{remote.root}: {summary}\n")
        console.print(_actors(cluster.actors))
        if cluster.decisions:
            console.print("\nLatest decisions")
            console.print(_decisions(cluster.decisions[-_DECISIONS_SHOWN:]))
    if not (cluster.sleep or cluster.serving("decode")):
        raise TandemError(
            f"{remote.root} has no serving decode actor; wait for one to start, or read its log"
        )


def _fetch(remote: Remote) -> tuple[_Cluster, bytes]:
    status, body = asyncio.run(remote.get(f"{remote.root}/cluster"))
    if status >= 500:
        fault = f"HTTP {status}: {error_message(body)}"
        raise TandemError(f"{remote.root} is not serving ({fault}); try again, or read its log")
    try:
        return _Cluster.model_validate_json(body), body
    except ValidationError:
        fault = "lists no actors" if status == 200 else f"gives HTTP {status}"
        raise TandemError(
            f"{remote.root} is not a Tandem server (/cluster {fault}); check the URL"
        ) from None


def _actors(actors: Sequence[_Actor]) -> Table:
    numbers = ["running", "waiting", "blocks used", "cached", "free"]
    table = table_of(["actor", "role", "state", "node"], numbers)
    for actor in actors:
        words = map(printable, (actor.id, actor.role, actor.state, actor.node))
        table.add_row(*words, *_sums([actor]), style="" if actor.state == "serving" else "yellow")
    table.add_row("total", "", "", "", *_sums(actors), style="bold")
    return table


def _sums(actors: Sequence[_Actor]) -> list[str]:
    used, total = sum(a.blocks.used for a in actors), sum(a.blocks.total for a in actors)
    return [
        f"{sum(a.running for a in actors):,}",
        f"{sum(a.waiting for a in actors):,}",
        f"{used:,} ({used / max(total, 1):.0%})",
        f"{sum(a.blocks.cached for a in actors):,}",
        f"{sum(a.blocks.free for a in actors):,}",
    ]


def _decisions(decisions: Sequence[_Decision]) -> Table:
    table = table_of(["time", "decision", "actor", "reason"])
    for decision in decisions:
        words = map(printable, (decision.kind, decision.actor, decision.reason))
        table.add_row(f"{decision.time.astimezone():%b %d %H:%M:%S}", *words)
    return table
