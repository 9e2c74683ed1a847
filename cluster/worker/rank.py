"""The Ray actors that host an attention group's other ranks, and how its first rank calls them.

Ray carries their start and the calls to copy blocks. Steps go over channels of their own; see
engine/distributed/.
"""

import asyncio
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayTaskError

from tandem.cluster.common import ray_compat
from tandem.cluster.common.clients import ActorClient, start_actor
from tandem.cluster.common.connection import await_reply
from tandem.cluster.worker.checkpoint_guard import guard_checkpoint, open_checkpoint
from tandem.cluster.worker.transport_registry import open_transports
from tandem.core.config import ServeConfig
from tandem.core.messages import RankProcess
from tandem.engine.distributed.channel import LOOPBACK, RankAddress, RankListener
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.follower_main import run_follower
from tandem.engine.kv_cache.block_conversion import KVLayouts
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.kvtransfer.resharding import (
    ActorTransport,
    RankTransport,
    TransportCall,
    TransportReply,
)
from tandem.kvtransfer.transports.base import Transport
from tandem.models.loader.sharding import Shard

START_SECONDS = 120  # for a process, once its resources are reserved
# A pull may take seconds, and must hold up no other call. A group's first rank has at most one
# under way for each peer, and a thread starts only when all others are busy.
_MAX_CONCURRENT_CALLS = 1000


@dataclass(frozen=True)
class RankInfo:
    process: RankProcess
    address: RankAddress
    gpus: list[str]  # in the form of CUDA_VISIBLE_DEVICES, which Ray may have been told not to set

    @classmethod
    def of_this_process(cls, listener: RankListener) -> "RankInfo":
        gpus = ray.get_runtime_context().get_accelerator_ids()["GPU"]
        return cls(this_process(), listener.address, gpus)


def this_process() -> RankProcess:
    node_id = ray.get_runtime_context().get_node_id()
    return RankProcess(ray_compat.node_ip_address(), os.getpid(), node_id)


def open_listener(spans_nodes: bool) -> RankListener:
    return RankListener(ray_compat.node_ip_address() if spans_nodes else LOOPBACK)


def select_gpu(ranks: Sequence[RankInfo], rank: int) -> int:
    """Call it before this process uses its GPU. Returns that one's ordinal. NCCL's multicast needs
    the ranks of a node to number its GPUs alike, so each sees those of them all."""
    node = ranks[rank].process.node_id
    neighbours = [number for number, each in enumerate(ranks) if each.process.node_id == node]
    if not (gpus := [gpu for number in neighbours for gpu in ranks[number].gpus]):
        return 0
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(sorted(gpus, key=lambda gpu: (len(gpu), gpu)))
    return neighbours.index(rank)


class Rank:
    def __init__(self, spans_nodes: bool) -> None:
        self._listener = open_listener(spans_nodes)
        self._pool: Future[KVPool] = Future()
        self._guard = ExitStack()
        self._transports: dict[str, RankTransport] = {}
        self._threads = ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "transfers", self._bind_pool)

    def info(self) -> RankInfo:
        return RankInfo.of_this_process(self._listener)

    def start(self, ranks: Sequence[RankInfo], rank: int) -> None:
        arguments = (self._listener, select_gpu(ranks, rank), self._pool.set_result)
        threading.Thread(target=run_follower, args=arguments, daemon=True).start()

    async def prepare_node(self, spec: EngineSpec) -> None:
        """Fetches the checkpoint, and guards it until `finish_load`."""
        await asyncio.to_thread(spec.backend.check_compilers)
        await asyncio.to_thread(self._guard.enter_context, guard_checkpoint(spec))

    async def fetch(self, spec: EngineSpec) -> None:
        """Raises if this node lacks the checkpoint, or its headers are wrong."""
        await asyncio.to_thread(open_checkpoint, spec)

    def finish_load(self) -> None:
        self._guard.close()

    def open_transports(
        self, config: ServeConfig, shard: Shard, layouts: KVLayouts
    ) -> dict[str, bytes]:
        """Returns their addresses."""
        self._transports = open_transports(self._bind_pool(), config, shard, layouts)
        return {name: transport.address for name, transport in self._transports.items()}

    async def call_transport(self, name: str, call: TransportCall) -> TransportReply:
        return await asyncio.wrap_future(self._threads.submit(self._transports[name].handle, call))

    def _bind_pool(self) -> KVPool:
        """A thread must be bound to the device before it uses the pool."""
        (pool := self._pool.result()).device.bind_thread()
        return pool


class Followers:
    """An attention group's ranks after the first, if any."""

    def __init__(self, options: Mapping[int, dict[str, Any]], spans_nodes: bool) -> None:
        """`options` are by the ranks' numbers in the actor."""
        self._numbers = list(options)
        self._ranks = [
            start_actor(Rank, each | {"max_concurrency": _MAX_CONCURRENT_CALLS}, spans_nodes)
            for each in options.values()
        ]
        self.processes: tuple[RankProcess, ...] = ()

    async def infos(self) -> list[RankInfo]:
        calls = [await_reply(rank.call(Rank.info), START_SECONDS) for rank in self._ranks]
        infos = await asyncio.gather(*calls)
        self.processes = tuple(info.process for info in infos)
        return infos

    async def start(self, ranks: Sequence[RankInfo]) -> None:
        """`ranks` are all the actor's."""
        own = zip(self._numbers, self._ranks, strict=True)
        calls = [rank.call(Rank.start, ranks, number) for number, rank in own]
        await asyncio.gather(*(await_reply(call, START_SECONDS) for call in calls))

    def one_on_each_other_node(self) -> list[ActorClient[Rank]]:
        by_node = {p.node_id: rank for p, rank in zip(self.processes, self._ranks, strict=True)}
        return [rank for node, rank in by_node.items() if node != this_process().node_id]

    async def fetch(self, spec: EngineSpec) -> None:
        try:
            await asyncio.gather(*(r.call(Rank.fetch, spec) for r in self.one_on_each_other_node()))
        except RayTaskError as error:
            raise error.cause from None

    def open_transports(
        self, pool: KVPool, config: ServeConfig, layouts: KVLayouts
    ) -> tuple[Sequence[Transport], tuple[dict[str, bytes], ...]]:
        """Returns the transports that every rank has, and the followers' addresses."""
        pool.device.bind_thread()
        size = 1 + len(self._ranks)
        opening = [
            rank.call(Rank.open_transports, config, Shard(number, size), layouts)
            for number, rank in enumerate(self._ranks, 1)
        ]
        own = open_transports(pool, config, Shard(0, size), layouts)
        addresses = ray.get(opening)
        transports = [
            ActorTransport(transport, [partial(_call, rank, name) for rank in self._ranks])
            for name, transport in own.items()
            if all(name in theirs for theirs in addresses)
        ]
        return transports, tuple(addresses)


def _call(rank: ActorClient[Rank], transport: str, call: TransportCall) -> Future[TransportReply]:
    return rank.call(Rank.call_transport, transport, call).future()
