"""Transfers between actors with different tensor-parallel sizes.

All ranks of an actor use the same block ids, and each pulls its own KV heads from those of the
sender's ranks that have them. Only rank 0 exchanges messages, so one lease covers all their reads.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import assert_never

from tandem.core.messages import Endpoint
from tandem.engine.kv_cache.kv_pool import HeadSlice
from tandem.kvtransfer.tickets import PoolTicket, RankTickets, Ticket
from tandem.kvtransfer.transports.base import PoolTransport
from tandem.models.loader.sharding import Shard


@dataclass(frozen=True)
class Connect:
    peer: Endpoint


@dataclass(frozen=True)
class Disconnect:
    peer: str


@dataclass(frozen=True)
class Export:
    blocks: Sequence[int]


@dataclass(frozen=True)
class Release:
    tickets: RankTickets


@dataclass(frozen=True)
class Pull:
    peer: str
    tickets: RankTickets
    blocks: Sequence[int]


# From rank 0 to another rank of its actor, and back.
TransportCall = Connect | Disconnect | Export | Release | Pull
TransportReply = bool | PoolTicket | None

RemoteRank = Callable[[TransportCall], Future[TransportReply]]


def source_ranks(kv_heads: int, receiver: Shard, senders: int) -> Iterator[tuple[int, HeadSlice]]:
    """The sender's ranks that have the receiver's heads. Of ranks with the same, the first."""
    ours = receiver.heads(kv_heads)
    for rank in range(0, senders, max(senders // kv_heads, 1)):
        theirs = Shard(rank, senders).heads(kv_heads)
        first, end = max(ours.start, theirs.start), min(ours.stop, theirs.stop)
        if first < end:
            offsets = (first - theirs.start, first - ours.start)
            yield rank, HeadSlice(end - first, len(theirs), *offsets)


class RankTransport:
    """One rank's part of a transport. It treats each of a peer's ranks as a peer of its own."""

    def __init__(self, transport: PoolTransport, shard: Shard, kv_heads: int) -> None:
        self.name, self.address = transport.name, transport.address
        self.keeps_copies = transport.keeps_copies
        self._transport = transport
        self._shard = shard
        self._kv_heads = kv_heads  # of the whole model
        self._sources: dict[str, list[tuple[Endpoint, int, HeadSlice]]] = {}  # by peer

    def handle(self, call: TransportCall) -> TransportReply:
        match call:
            case Connect(peer):
                return self.connect(peer)
            case Export(blocks):
                return self.export(blocks)
            case Disconnect(peer_id):
                self.disconnect(peer_id)
            case Release(tickets):
                self.release(tickets)
            case Pull(peer_id, tickets, blocks):
                self.pull(peer_id, tickets, blocks)
            case _:
                assert_never(call)
        return None

    def connect(self, peer: Endpoint) -> bool:
        if peer.id not in self._sources:
            found = source_ranks(self._kv_heads, self._shard, 1 + len(peer.followers))
            self._sources[peer.id] = [(peer.of_rank(rank), rank, heads) for rank, heads in found]
        return all(self._transport.connect(source) for source, _, _ in self._sources[peer.id])

    def disconnect(self, peer: str) -> None:
        for source, _, _ in self._sources.pop(peer, ()):
            self._transport.disconnect(source.id)

    def export(self, blocks: Sequence[int]) -> PoolTicket | None:
        is_read = self._shard.rank in dict(source_ranks(self._kv_heads, Shard(), self._shard.size))
        return self._transport.export(blocks) if is_read else None

    def release(self, tickets: RankTickets) -> None:
        if (ticket := tickets.by_rank[self._shard.rank]) is not None:
            self._transport.release(ticket)

    def pull(self, peer: str, tickets: RankTickets, blocks: Sequence[int]) -> None:
        if (found := self._sources.get(peer)) is None:
            raise RuntimeError(f"the pool of {peer} is not open")
        for source, rank, heads in found:
            ticket = tickets.by_rank[rank]
            assert ticket is not None
            self._transport.pull(source.id, ticket, blocks, heads)


class ActorTransport:
    """A transport for all of an actor's ranks at once."""

    def __init__(self, own: RankTransport, followers: Sequence[RemoteRank] = ()) -> None:
        self.name, self.address, self.keeps_copies = own.name, own.address, own.keeps_copies
        self._own = own
        self._followers = followers
        self._connected: set[str] = set()  # peers that all ranks reach; a failure asks them again

    def connect(self, peer: Endpoint) -> bool:
        if not self._own.connect(peer):
            return False
        if peer.id not in self._connected and all(self._results(Connect(peer))):
            self._connected.add(peer.id)
        return peer.id in self._connected

    def disconnect(self, peer: str) -> None:
        self._connected.discard(peer)
        self._own.disconnect(peer)
        for follower in self._followers:
            follower(Disconnect(peer))

    def export(self, blocks: Sequence[int]) -> RankTickets:
        replies = self._broadcast(Export(blocks))
        tickets = RankTickets(tuple(map(_ticket_in, replies)))
        if error := next(filter(None, (reply.exception() for reply in replies)), None):
            self.release(tickets)
            raise error
        return tickets

    def release(self, ticket: Ticket) -> None:
        assert isinstance(ticket, RankTickets)
        self._results(Release(ticket))

    def pull(self, peer: str, ticket: Ticket, blocks: Sequence[int]) -> None:
        assert isinstance(ticket, RankTickets)
        try:
            self._results(Pull(peer, ticket, blocks))
        except Exception:
            self._connected.discard(peer)
            raise

    def _results(self, call: TransportCall) -> list[TransportReply]:
        return [reply.result() for reply in self._broadcast(call)]

    def _broadcast(self, call: TransportCall) -> list[Future[TransportReply]]:
        """Waits for every rank even if one fails, since the blocks are released afterwards."""
        replies = [follower(call) for follower in self._followers]
        own: Future[TransportReply] = Future()
        try:
            own.set_result(self._own.handle(call))
        except Exception as error:
            own.set_exception(error)
        wait(replies)
        return [own, *replies]


def _ticket_in(reply: Future[TransportReply]) -> PoolTicket | None:
    result = None if reply.exception() else reply.result()
    return result if isinstance(result, PoolTicket) else None
