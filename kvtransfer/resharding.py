"""Transfers between actors of any numbers of ranks.

All ranks of an actor use the same block ids, and each pulls its own KV heads from those of the
sender's ranks that have them. Rank 0 speaks for all, so one lease covers all their reads.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

from tandem.core.messages import Endpoint
from tandem.engine.kv_cache.kv_pool import HeadSlice
from tandem.kvtransfer.transports.base import PoolTransport
from tandem.models.loader.sharding import Shard

Remote = Callable[[str, tuple[object, ...]], Future[Any]]  # calls a method of a `RankTransport`


def sources(kv_heads: int, reader: Shard, senders: int) -> Iterator[tuple[int, HeadSlice]]:
    """By the sender's rank. Of those with the same heads, the first sends."""
    ours = reader.heads(kv_heads)
    for rank in range(0, senders, max(senders // kv_heads, 1)):
        theirs = Shard(rank, senders).heads(kv_heads)
        first, end = max(ours.start, theirs.start), min(ours.stop, theirs.stop)
        if first < end:
            yield (
                rank,
                HeadSlice(end - first, len(theirs), first - theirs.start, first - ours.start),
            )


class RankTransport:
    """One rank's share of a transport, to which each of a peer's ranks is a peer of its own."""

    def __init__(self, plain: PoolTransport, shard: Shard, kv_heads: int) -> None:
        self.name, self.address, self.keeps_copies = plain.name, plain.address, plain.keeps_copies
        self._transport = plain
        self._shard = shard
        self._kv_heads = kv_heads  # of the whole model
        self._sources: dict[str, list[tuple[Endpoint, int, HeadSlice]]] = {}  # by peer

    def connect(self, peer: Endpoint) -> bool:
        if peer.id not in self._sources:
            found = sources(self._kv_heads, self._shard, 1 + len(peer.followers))
            self._sources[peer.id] = [(peer.of_rank(rank), rank, heads) for rank, heads in found]
        return all(self._transport.connect(source) for source, _, _ in self._sources[peer.id])

    def disconnect(self, peer: str) -> None:
        for source, _, _ in self._sources.pop(peer, ()):
            self._transport.disconnect(source.id)

    def export(self, blocks: Sequence[int]) -> object:
        is_read = self._shard.rank in dict(sources(self._kv_heads, Shard(), self._shard.size))
        return self._transport.export(blocks) if is_read else None

    def release(self, tickets: Any) -> None:
        if (ticket := tickets[self._shard.rank]) is not None:
            self._transport.release(ticket)

    def pull(self, peer: str, tickets: Any, blocks: Sequence[int]) -> None:
        if (found := self._sources.get(peer)) is None:
            raise RuntimeError(f"the pool of {peer} is not open")
        for source, rank, heads in found:
            self._transport.pull(source.id, tickets[rank], blocks, heads)


class ActorTransport:
    """A transport for all of an actor's ranks at once."""

    def __init__(self, own: RankTransport, followers: Sequence[Remote] = ()) -> None:
        self.name, self.address, self.keeps_copies = own.name, own.address, own.keeps_copies
        self._own = own
        self._followers = followers
        self._reached: set[str] = set()  # by the followers, who are asked again after a failure

    def connect(self, peer: Endpoint) -> bool:
        if not self._own.connect(peer):
            return False
        if peer.id not in self._reached and all(self._on_all("connect", peer)):
            self._reached.add(peer.id)
        return peer.id in self._reached

    def disconnect(self, peer: str) -> None:
        self._reached.discard(peer)
        self._own.disconnect(peer)
        for follower in self._followers:
            follower("disconnect", (peer,))

    def export(self, blocks: Sequence[int]) -> object:
        calls = self._call_all("export", blocks)
        try:
            return tuple(call.result() for call in calls)
        except Exception:
            self.release(tuple(None if call.exception() else call.result() for call in calls))
            raise

    def release(self, ticket: Any) -> None:
        self._on_all("release", ticket)

    def pull(self, peer: str, ticket: Any, blocks: Sequence[int]) -> None:
        try:
            self._on_all("pull", peer, ticket, blocks)
        except Exception:
            self._reached.discard(peer)
            raise

    def _on_all(self, method: str, *arguments: object) -> tuple[Any, ...]:
        return tuple(call.result() for call in self._call_all(method, *arguments))

    def _call_all(self, method: str, *arguments: object) -> list[Future[Any]]:
        """Even if one fails it waits for all, since the blocks are let go afterwards."""
        calls = [follower(method, arguments) for follower in self._followers]
        own: Future[Any] = Future()
        try:
            own.set_result(getattr(self._own, method)(*arguments))
        except Exception as error:
            own.set_exception(error)
        wait(calls)
        return [own, *calls]
