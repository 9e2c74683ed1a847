"""`tandem status`: the actors of a running cluster, and its controller's latest decisions."""

import asyncio
import json
from collections.abc import Sequence
from datetime import datetime

from pydantic import BaseModel, ValidationError
from rich.table import Table

from tandem.commands.remote_server import RemoteServer, extract_error_message
from tandem.commands.terminal import make_table, plain_console, printable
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
    def sleep_state(self) -> str | None:
        return None if self.state in (None, "awake") else str(self.state).replace("_", " ")

    def count_serving(self, role: str) -> int:
        return sum((actor.role, actor.state) == (role, "serving") for actor in self.actors)


def show_status(url: str, key: str | None, as_json: bool) -> None:
    """Prints the cluster, and then raises if it is awake but has no serving decode actor."""
    remote = RemoteServer.at(url, key)
    cluster, body = _fetch(remote)
    if as_json:
        print(json.dumps(json.loads(body), indent=2))
    else:
        console = plain_console()
        prefill, decode = cluster.count_serving("prefill"), cluster.count_serving("decode")
        summary = printable(cluster.sleep_state or f"{prefill} prefill and {decode} decode serving")
        console.print(f"{remote.root}: {summary}\n")
        console.print(_actor_table(cluster.actors))
        if cluster.decisions:
            console.print("\nLatest decisions")
            console.print(_decision_table(cluster.decisions[-_DECISIONS_SHOWN:]))
    if not (cluster.sleep_state or cluster.count_serving("decode")):
        raise TandemError(
            f"{remote.root} has no serving decode actor; wait for one to start, or read its log"
        )


def _fetch(remote: RemoteServer) -> tuple[_Cluster, bytes]:
    status, body = asyncio.run(remote.get(f"{remote.root}/cluster"))
    if status >= 500:
        problem = f"HTTP {status}: {extract_error_message(body)}"
        raise TandemError(f"{remote.root} is not serving ({problem}); try again, or read its log")
    try:
        return _Cluster.model_validate_json(body), body
    except ValidationError:
        problem = "lists no actors" if status == 200 else f"gives HTTP {status}"
        raise TandemError(
            f"{remote.root} is not a Tandem server (/cluster {problem}); check the URL"
        ) from None


def _actor_table(actors: Sequence[_Actor]) -> Table:
    numbers = ["running", "waiting", "blocks used", "cached", "free"]
    table = make_table(["actor", "role", "state", "node"], numbers)
    for actor in actors:
        words = map(printable, (actor.id, actor.role, actor.state, actor.node))
        table.add_row(
            *words, *_sum_counts([actor]), style="" if actor.state == "serving" else "yellow"
        )
    table.add_row("total", "", "", "", *_sum_counts(actors), style="bold")
    return table


def _sum_counts(actors: Sequence[_Actor]) -> list[str]:
    used, total = sum(a.blocks.used for a in actors), sum(a.blocks.total for a in actors)
    return [
        f"{sum(a.running for a in actors):,}",
        f"{sum(a.waiting for a in actors):,}",
        f"{used:,} ({used / max(total, 1):.0%})",
        f"{sum(a.blocks.cached for a in actors):,}",
        f"{sum(a.blocks.free for a in actors):,}",
    ]


def _decision_table(decisions: Sequence[_Decision]) -> Table:
    table = make_table(["time", "decision", "actor", "reason"])
    for decision in decisions:
        words = map(printable, (decision.kind, decision.actor, decision.reason))
        table.add_row(f"{decision.time.astimezone():%b %d %H:%M:%S}", *words)
    return table
