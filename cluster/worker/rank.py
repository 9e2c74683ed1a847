"""The Ray actors that host a worker's other ranks, and the worker's hold on them.

Ray carries their start and the orders to copy blocks. Steps go over the sockets of engine/distributed/leader.py.
"""

import logging
import os
import socket
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray

from tandem.cluster.common.connection import SILENCE_SECONDS
from tandem.cluster.common.rank_placement import follower_options
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.engine.distributed.leader import Leader
from tandem.engine.follower_main import run_follower
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.kvtransfer.resharding import ActorTransport, RankTransport
from tandem.kvtransfer.transports.base import PoolTransport, Transport
from tandem.kvtransfer.transports.object_store import ObjectStore
from tandem.models.loader.sharding import Shard

logger = logging.getLogger(__name__)

_START_SECONDS = 120  # for a process, once its resources are reserved
_CARDS = "CUDA_VISIBLE_DEVICES"


class Rank:
    def __init__(self) -> None:
        self._door = socket.socket(socket.AF_UNIX)
        self._door.bind("")  # Linux picks a name that is no file
        self._door.listen()
        self._pool: Future[KVPool] = Future()
        self._transports: dict[str, RankTransport] = {}

    def introduce(self) -> tuple[int, bytes, list[str]]:
        return os.getpid(), self._door.getsockname(), _assigned_cards()

    def start(self, variables: dict[str, str], ordinal: int) -> None:
        """Anybody on this host can knock, and what comes through is unpickled."""
        os.environ.update(variables)
        while _user_of(end := self._door.accept()[0]) != os.geteuid():
            end.close()
        self._door.close()
        arguments = (end, ordinal, self._pool.set_result)
        threading.Thread(target=run_follower, args=arguments, daemon=True).start()

    def open(self, config: ServeConfig, shard: Shard, kv_heads: int) -> dict[str, bytes]:
        self._transports = _transports(self._bound_pool(), config, shard, kv_heads)
        return {name: transport.address for name, transport in self._transports.items()}

    def copy(self, transport: str, method: str, arguments: tuple[object, ...]) -> object:
        self._bound_pool()
        return getattr(self._transports[transport], method)(*arguments)

    def _bound_pool(self) -> KVPool:
        """Ray runs each call on any of its threads."""
        (pool := self._pool.result()).device.bind_thread()
        return pool


class Followers:
    """There are none at a size of 1. It must be made before this process uses its card."""

    def __init__(self, actor_id: str, size: int, on_gpus: bool) -> None:
        kind: Any = ray.remote(Rank)
        self._handles = [
            # A copy may take seconds, and must not hold up a `connect`.
            kind.options(**follower_options(actor_id, rank), max_concurrency=4).remote()
            for rank in range(1, size)
        ]
        met = ray.get(
            [handle.introduce.remote() for handle in self._handles], timeout=_START_SECONDS
        )
        self.pids = tuple(pid for pid, _, _ in met)
        # NCCL's multicast needs all ranks to number the cards alike. Rank n takes card n of them.
        cards = [*_assigned_cards(), *(card for _, _, theirs in met for card in theirs)]
        in_order = ",".join(sorted(cards, key=lambda card: (len(card), card)))
        variables = {_CARDS: in_order} if on_gpus and cards else {}
        os.environ.update(variables)
        ends = [_knock(door) for _, door, _ in met]
        starts = [
            handle.start.remote(variables, rank if on_gpus else 0)
            for rank, handle in enumerate(self._handles, 1)
        ]
        ray.get(starts, timeout=_START_SECONDS)
        self.leader = Leader(ends) if ends else None

    def connect(
        self, pool: KVPool, config: ServeConfig, kv_heads: int
    ) -> tuple[Sequence[Transport], tuple[dict[str, bytes], ...]]:
        """The transports that every rank has, and the followers' addresses."""
        size = 1 + len(self._handles)
        opening = [
            handle.open.remote(config, Shard(rank, size), kv_heads)
            for rank, handle in enumerate(self._handles, 1)
        ]
        own, addresses = _transports(pool, config, Shard(0, size), kv_heads), ray.get(opening)
        return [
            ActorTransport(transport, [partial(_copy, handle, name) for handle in self._handles])
            for name, transport in own.items()
            if all(name in theirs for theirs in addresses)
        ], tuple(addresses)


def _assigned_cards() -> list[str]:
    """As CUDA_VISIBLE_DEVICES takes them, which Ray may have been told not to set."""
    return ray.get_runtime_context().get_accelerator_ids()["GPU"]


def _copy(handle: Any, transport: str, method: str, arguments: tuple[object, ...]) -> Future[Any]:
    return handle.copy.remote(transport, method, arguments).future()


def _knock(door: bytes) -> socket.socket:
    end = socket.socket(socket.AF_UNIX)
    end.connect(door)
    if _user_of(end) != os.geteuid():
        raise TandemError("a rank has died, and another user's program has taken its socket")
    return end


def _user_of(end: socket.socket) -> int:
    credentials = struct.Struct("iII")  # process, user and group
    packed = end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return credentials.unpack(packed)[1]


def _transports(
    pool: KVPool, config: ServeConfig, shard: Shard, kv_heads: int
) -> dict[str, RankTransport]:
    """The best first."""
    found: list[PoolTransport] = []
    if pool.device.name == "cuda":
        from tandem.kvtransfer.transports.cuda_ipc import CudaIpc

        try:
            found.append(CudaIpc(pool))
        except RuntimeError as error:
            logger.warning("this host has no CUDA IPC: %s", error)
    if config.kv_transport != "auto":
        from tandem.kvtransfer.transports.mooncake import Mooncake

        node = ray.util.get_node_ip_address()
        found.append(Mooncake(pool, node, "tcp" if "tcp" in config.kv_transport else "rdma"))
    found.append(ObjectStore(pool, ray.put, partial(ray.get, timeout=SILENCE_SECONDS)))
    return {plain.name: RankTransport(plain, shard, kv_heads) for plain in found}
