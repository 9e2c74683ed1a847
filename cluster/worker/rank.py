"""The Ray actors that host a worker's other tensor-parallel ranks, and how rank 0 starts them.

Ray carries their start and the calls to copy blocks. Steps go over Unix sockets; see
engine/distributed/.
"""

import asyncio
import os
import socket
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import ray

from tandem.cluster.common.clients import ActorClient, start_actor
from tandem.cluster.common.rank_placement import follower_options
from tandem.cluster.worker.transport_registry import open_transports
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.engine.distributed.leader import Leader
from tandem.engine.follower_main import run_follower
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.kvtransfer.resharding import (
    ActorTransport,
    RankTransport,
    TransportCall,
    TransportReply,
)
from tandem.kvtransfer.transports.base import Transport
from tandem.models.loader.sharding import Shard

_START_SECONDS = 120  # for a process, once its resources are reserved
# A pull may take seconds, and must hold up no other call. Rank 0 has at most one under way for each
# peer, and a thread starts only when all others are busy.
_MAX_CONCURRENT_CALLS = 1000


@dataclass(frozen=True)
class RankInfo:
    pid: int
    socket_address: bytes
    gpus: list[str]


class Rank:
    def __init__(self) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("")  # Linux picks a name that is no file
        self._listener.listen()
        self._pool: Future[KVPool] = Future()
        self._transports: dict[str, RankTransport] = {}
        self._threads = ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "transfers", self._bind_pool)

    def info(self) -> RankInfo:
        return RankInfo(os.getpid(), self._listener.getsockname(), _assigned_gpus())

    def start(self, variables: dict[str, str], ordinal: int) -> None:
        """Accepts only our own user: anybody on this host can connect, and we unpickle."""
        os.environ.update(variables)
        while _peer_uid(connection := self._listener.accept()[0]) != os.geteuid():
            connection.close()
        self._listener.close()
        arguments = (connection, ordinal, self._pool.set_result)
        threading.Thread(target=run_follower, args=arguments, daemon=True).start()

    def open_transports(self, config: ServeConfig, shard: Shard, kv_heads: int) -> dict[str, bytes]:
        """Returns their addresses."""
        self._transports = open_transports(self._bind_pool(), config, shard, kv_heads)
        return {name: transport.address for name, transport in self._transports.items()}

    async def call_transport(self, name: str, call: TransportCall) -> TransportReply:
        return await asyncio.wrap_future(self._threads.submit(self._transports[name].handle, call))

    def _bind_pool(self) -> KVPool:
        """A thread must be bound to the device before it uses the pool."""
        (pool := self._pool.result()).device.bind_thread()
        return pool


class Followers:
    """The ranks after the first, if any. Make it before this process uses its GPU."""

    def __init__(self, actor_id: str, size: int, on_gpus: bool) -> None:
        self._ranks = [
            start_actor(
                Rank, follower_options(actor_id, rank) | {"max_concurrency": _MAX_CONCURRENT_CALLS}
            )
            for rank in range(1, size)
        ]
        infos = ray.get([rank.call(Rank.info) for rank in self._ranks], timeout=_START_SECONDS)
        self.pids = tuple(info.pid for info in infos)

        # NCCL's multicast needs all ranks to number the GPUs alike. Rank n takes GPU n of them.
        gpus = [*_assigned_gpus(), *(gpu for info in infos for gpu in info.gpus)]
        in_order = ",".join(sorted(gpus, key=lambda gpu: (len(gpu), gpu)))
        variables = {"CUDA_VISIBLE_DEVICES": in_order} if on_gpus and gpus else {}
        os.environ.update(variables)

        sockets = [_connect(info.socket_address) for info in infos]
        starts = [
            rank.call(Rank.start, variables, number if on_gpus else 0)
            for number, rank in enumerate(self._ranks, 1)
        ]
        ray.get(starts, timeout=_START_SECONDS)
        self.leader = Leader(sockets) if sockets else None

    def open_transports(
        self, pool: KVPool, config: ServeConfig, kv_heads: int
    ) -> tuple[Sequence[Transport], tuple[dict[str, bytes], ...]]:
        """Returns the transports that every rank has, and the followers' addresses."""
        size = 1 + len(self._ranks)
        opening = [
            rank.call(Rank.open_transports, config, Shard(number, size), kv_heads)
            for number, rank in enumerate(self._ranks, 1)
        ]
        own = open_transports(pool, config, Shard(0, size), kv_heads)
        addresses = ray.get(opening)
        transports = [
            ActorTransport(transport, [partial(_call, rank, name) for rank in self._ranks])
            for name, transport in own.items()
            if all(name in theirs for theirs in addresses)
        ]
        return transports, tuple(addresses)


def _assigned_gpus() -> list[str]:
    """In the form of CUDA_VISIBLE_DEVICES, which Ray may have been told not to set."""
    return ray.get_runtime_context().get_accelerator_ids()["GPU"]


def _call(rank: ActorClient[Rank], transport: str, call: TransportCall) -> Future[TransportReply]:
    return rank.call(Rank.call_transport, transport, call).future()


def _connect(address: bytes) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    if _peer_uid(connection) != os.geteuid():
        raise TandemError("a rank has died, and another user's program has taken its socket")
    return connection


def _peer_uid(connection: socket.socket) -> int:
    credentials = struct.Struct("iII")  # process, user and group
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return credentials.unpack(packed)[1]
