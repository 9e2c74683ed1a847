"""Which GPUs, roles and limits the actors get, with the real WorkerManager on made-up GPUs."""

import asyncio
import os
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from benchmarks.common.models import SMALL_LLAMA, model_folder
from tandem.cluster.ray_settings import configure_ray
from tandem.core.config import ServeConfig
from tandem.core.messages import RankProcess
from tandem.core.parallel import ParallelConfig
from tandem.core.progress import Progress
from tests.cluster.snapshots import actor_snapshot
from tests.helpers.network_namespace import run_in_namespace


@dataclass
class FakeSpec:
    config: ServeConfig
    device: str = "cuda"
    expert_tokens: dict = field(default_factory=dict)


class FakeWorker:
    """A worker with no model. It tells which GPU it got. As a prefill actor, it never loads."""

    def __init__(self, name, role, config, spec, sharers):
        self._role = role
        self._load_seconds = 3600 if role == "prefill" else 0
        self._limits = spec.config.target_itl_ms, spec.config.target_ttft_ms

    async def initial_role(self):
        return self._role

    async def progress(self):
        return Progress()

    async def info(self):
        import ray

        await asyncio.sleep(self._load_seconds)
        [gpu], node = ray.get_gpu_ids(), ray.get_runtime_context().get_node_id()
        fingerprint = SimpleNamespace(digests=("", ""))
        endpoint = SimpleNamespace(fingerprint=fingerprint, num_blocks=1)
        info = SimpleNamespace(gpu=(node, gpu), node=node, endpoint=endpoint)
        info.layout, info.ranks = ParallelConfig(), [RankProcess(node, 0, node)]
        return info

    async def settle(self, version):
        return await self.info()

    async def status(self):
        measured = random.randrange(50, 10**9)  # each actor would find other defaults
        itl, ttft = ((limit or measured) / 1e3 for limit in self._limits)
        report = SimpleNamespace(step_budget=SimpleNamespace(target_seconds=itl, ttft_seconds=ttft))
        return SimpleNamespace(role=self._role, state="serving", report=report)

    async def watch(self):
        await asyncio.Event().wait()


def test_an_actor_gets_an_unused_gpu_or_else_the_emptiest_group_that_has_one():
    from tandem.cluster.controller.gpu_placement import GpuGroup, choose_gpu

    full, two, one, pending = (
        GpuGroup("a", 3),
        GpuGroup("b", 2),
        GpuGroup("c", 1),
        GpuGroup("d", 1, True),
    )
    assert choose_gpu([one], gpus=2, sharers=3) is None
    assert choose_gpu([full, two, one], gpus=3, sharers=3) == one
    assert choose_gpu([pending, two], gpus=2, sharers=3) == two
    assert choose_gpu([full, pending], gpus=1, sharers=3) == pending
    assert choose_gpu([full], gpus=1, sharers=3) is None


@pytest.mark.parametrize(
    ("device", "gpus", "flags", "spreads"),
    [
        ("cuda", 4, {"decode": 4}, True),
        ("cuda", 4, {"max_actors": 8}, True),
        ("cuda", 4, {"decode": 3}, False),
        ("cuda", 4, {"decode": 4, "actors_per_device": 2}, False),
        ("cuda", 4, {"decode": 4, "tensor_parallel_size": 2}, False),
        ("cuda", 1, {"decode": 4}, False),
        ("cpu", 4, {"decode": 4}, False),
    ],
)
def test_ray_chooses_unless_actors_share_several_gpus_by_default(device, gpus, flags, spreads):
    from tandem.cluster.common.ray_compat import NodeInfo
    from tandem.cluster.controller.resources import RankResources

    config = ServeConfig(model="-", **flags)
    node = NodeInfo("", "", is_head=True, num_cpus=8, num_gpus=gpus)
    with patch("tandem.cluster.common.ray_compat.alive_nodes", lambda: [node]):
        assert RankResources.of(config, FakeSpec(config, device)).spreads == spreads


@pytest.mark.timeout(240)
@pytest.mark.parametrize("scenario", ["on_one_node", "as_nodes_come_and_go"])
def test_actors_spread_over_the_gpus(scenario):
    script = f"from {__name__} import run, {scenario}; run({scenario})"
    done = run_in_namespace([sys.executable, "-c", script], timeout=220)
    assert done.returncode == 0, done.stdout[-6000:]


@pytest.mark.parametrize("ray_sets_them", [True, False])
def test_ranks_fill_whole_nodes_and_see_their_own_gpus_in_one_order(ray_sets_them, monkeypatch):
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", str(int(not ray_sets_them)))
    script = f"from {__name__} import run, with_ranks; run(with_ranks)"
    done = run_in_namespace([sys.executable, "-c", script], timeout=220)
    assert done.returncode == 0, done.stdout[-6000:]


class QuietRank:
    """Mixed into the real one. It loads nothing, and tells what it would load on."""

    def start(self, ranks, number):
        from tandem.cluster.worker.rank import select_gpu

        self._ordinal = select_gpu(ranks, number)

    def place(self):
        return os.environ["CUDA_VISIBLE_DEVICES"], self._ordinal


class QuietWorker(FakeWorker):
    """Likewise for a group's first rank. It starts the others as a real one does."""

    def __init__(self, name, role, config, spec, sharers):
        from tandem.cluster.worker.rank_start import RankStart

        super().__init__(name, "decode", config, spec, sharers)
        self._ranks, self._layout = RankStart(name, spec.config.parallel), spec.config.parallel
        self._info = asyncio.create_task(self._meet(role, config, spec, sharers))

    async def own_ranks(self):
        return await self._ranks.own_ranks

    async def all_ranks(self):
        return await self._ranks.all_ranks

    async def info(self):
        return await self._info

    async def status(self):
        return actor_snapshot("").status

    async def _meet(self, *arguments):
        from tandem.cluster.common.clients import start_actor
        from tandem.cluster.worker import rank

        ranks = self._ranks
        with patch.object(rank, "Rank", type("Rank", (QuietRank, rank.Rank), {})):
            await ranks.meet(
                lambda name, options: start_actor(QuietWorker, options, name, *arguments)
            )
        info = await super().info()
        info.layout, info.ranks = self._layout, [each.process for each in await ranks.own_ranks]
        info.group, info.max_rows = ranks.group, 1
        info.places = [(os.environ["CUDA_VISIBLE_DEVICES"], ranks.ordinal)]
        info.places += [await each.handle.place.remote() for each in ranks.followers._ranks]
        return info


async def with_ranks(cluster):
    """The nodes are too small for two whole attention groups, so one has to span them."""

    nodes = [add_node(cluster, gpus).node_id for gpus in (3, 1)]
    sizes = {"prefill": 0, "tensor_parallel_size": 2, "data_parallel_size": 2}
    workers = manager_factory(QuietWorker, **sizes)()
    workers.start("decode")
    await until(lambda: workers.groups or workers.failure, 120)
    assert workers.failure is None
    infos = [group.snapshot.info for group in workers.groups]
    assert sorted(len({rank.node_id for rank in info.ranks}) for info in infos) == [1, 2]
    for node, gpus in zip(nodes, ("0,1,2", "0"), strict=True):
        pairs = (pair for info in infos for pair in zip(info.ranks, info.places, strict=True))
        places = [place for rank, place in pairs if rank.node_id == node]
        assert places == [(gpus, ordinal) for ordinal in range(len(gpus.split(",")))]

    with patch("tandem.cluster.controller.worker_manager._ROOM_WAIT_SECONDS", 1):
        name = workers.start("decode")
        await until(lambda: workers.shortages)
        assert workers.shortages[name] == "it needs 4 of the cluster's 4 GPUs, and 0 are free"
        await until(lambda: demands() == [{"GPU": 1}] * 4)
        add_node(cluster, gpus=2)  # now whole groups would fit, so it waits for room for those
        await until(lambda: demands() == [{"GPU": 2}] * 2)
    workers.stop_all_and_track_exits()
    assert len(workers.exiting) == 4 and not await workers.wait_for_exits()
    await until(lambda: free_gpus() == 6)


def run(scenario):
    """In a namespace, all of whose processes end with this one."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        configure_ray("127.0.0.1", Path(scratch), max_requests=100)
        os.environ["RAY_TMPDIR"] = scratch
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        from ray.cluster_utils import Cluster

        with patch("ray._private.node.Node.start_api_server"):
            asyncio.run(scenario(Cluster()))


def add_node(cluster, gpus):
    import ray

    sizes = {"num_cpus": 0, "num_gpus": gpus, "object_store_memory": 80 << 20}
    node = cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, **sizes)
    if not ray.is_initialized():
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
    return node


def manager_factory(worker_class=FakeWorker, **flags):
    from tandem.cluster.common.background_tasks import BackgroundTasks
    from tandem.cluster.controller.launch import Launch
    from tandem.cluster.controller.resources import RankResources
    from tandem.cluster.controller.worker_manager import WorkerManager

    config = ServeConfig(model="-", **flags)
    resources = RankResources.of(config, FakeSpec(config))
    launch = Launch(worker_class, config, FakeSpec(config), resources)
    return lambda: WorkerManager(launch, BackgroundTasks(lambda: os._exit(1)), print)


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        await asyncio.sleep(0.05)


async def start(workers, count, waiting=0):
    """Returns how many actors each GPU in use has, once all but `waiting` run."""
    for _ in range(count):
        workers.start("decode")
    await until(lambda: len(workers.starting) <= waiting)
    assert workers.failure is None
    return sorted(Counter(actor.info.gpu for actor in workers.actors.values()).values())


def neighbours(workers, count):
    """The names of the actors on some GPU that has so many."""
    on_gpu = {}
    for name, actor in workers.actors.items():
        on_gpu.setdefault(actor.info.gpu, []).append(name)
    return next(names for names in on_gpu.values() if len(names) == count)


async def kill(workers, names):
    import ray

    for name in names:
        ray.kill(ray.get_actor(name, "tandem"))
    await until(lambda: not workers.actors.keys() & set(names))


def limits(actor):
    budget = actor.status.report.step_budget
    return budget.target_seconds, budget.ttft_seconds


def free_gpus():
    import ray

    return ray.available_resources().get("GPU", 0)


def demands():
    """The bundles that Ray's autoscaler is asked to find nodes for."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
    gangs = state.pending_gang_resource_requests
    return [dict(request.resources_bundle) for gang in gangs for request in gang.requests]


async def on_one_node(cluster):
    import ray

    add_node(cluster, gpus=4)
    new_manager = manager_factory(max_actors=8)
    workers = new_manager()
    assert await start(workers, 1) == [1]
    [first] = workers.actors.values()
    assert await start(workers, 1) == [1, 1]
    assert await start(workers, 3) == [1, 1, 1, 2]
    await kill(workers, neighbours(workers, 1))
    assert await start(workers, 1) == [1, 1, 1, 2]
    await kill(workers, neighbours(workers, 2)[:1])
    assert await start(workers, 0) == [1, 1, 1, 1]

    # The controller dies, and so does an actor before the next controller starts.
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    ray.kill(ray.get_actor(next(iter(workers.actors)), "tandem"))
    await asyncio.sleep(1)
    was_ready = dict.fromkeys(workers.actors, "decode")
    await (workers := new_manager()).adopt(was_ready)
    assert workers.losses == 1
    await until(lambda: free_gpus() == 1)
    assert await start(workers, 6, waiting=1) == [2, 2, 2, 2]
    for actor in workers.actors.values():  # added, replaced or started by the next controller
        assert limits(actor) == pytest.approx(limits(first), rel=1e-12)
    await until(lambda: demands() == [{"GPU": 1}])
    workers.stop(neighbours(workers, 2)[0])  # as after a drain, for which the ninth was waiting
    assert await start(workers, 0) == [2, 2, 2, 2]
    await until(lambda: not demands())

    workers.stop_all_and_track_exits()
    assert not await workers.wait_for_exits()
    await until(lambda: free_gpus() == 4)

    (held := ray.util.placement_group([{"GPU": 2}], name="tandem-trainer")).wait(30)  # not ours
    await workers.adopt({})
    assert await start(workers, 3) == [1, 2]
    workers.stop_all_and_track_exits()
    await until(lambda: free_gpus() == 2 and not demands())

    # A GPU that comes back a little late, as a stopped actor's does, is worth the wait.
    asyncio.get_running_loop().call_later(3, ray.util.remove_placement_group, held)
    assert await start(workers, 3) == [1, 1, 1]


def default_roles(**flags):
    """For `--address` or a Serve config: the prefill actors, and whether prompts go by cost."""
    from tandem.cluster.application import fit_to_cluster

    with model_folder(SMALL_LLAMA) as folder:
        config, _ = fit_to_cluster(ServeConfig(model=folder, **flags))
    return config.prefill, config.places_by_cost


async def as_nodes_come_and_go(cluster):
    import ray
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    from tandem.cluster.common import ray_compat

    add_node(cluster, gpus=2)
    assert default_roles(tensor_parallel_size=2) == (0, True)
    assert default_roles() == (1, True)
    assert default_roles(decode=1) == (1, False)
    second = add_node(cluster, gpus=2)
    assert default_roles(tensor_parallel_size=2) == (1, True)
    workers = manager_factory(max_actors=8)()
    assert await start(workers, 4) == [1, 1, 1, 1]
    loading = [ray.get_actor(workers.start("prefill"), "tandem") for _ in range(4)]
    await until(lambda: all(map(ray_compat.is_actor_alive, loading)))
    cluster.remove_node(second, allow_graceful=False)
    await until(lambda: len(workers.actors) == len(workers.starting) == 2)
    assert workers.failure is None  # a lost node says nothing about the next start
    for handle in loading:
        ray.kill(handle)
    await until(lambda: workers.failure)
    await asyncio.sleep(1)
    assert workers._failed_starts == 1 and not workers.start_error()
    await until(lambda: not workers.starting)
    workers.failure = None
    assert await start(workers, 3, waiting=1) == [2, 2]
    await until(lambda: demands() == [{"GPU": 1}])
    third = add_node(cluster, gpus=2)
    assert await start(workers, 0) == [1, 2, 2]

    gcs = ray._private.worker.global_worker.gcs_client
    gcs.drain_node(third.node_id, DRAIN_NODE_REASON_PREEMPTION, "test", 0)
    await until(lambda: third.node_id in ray._private.state.state.get_draining_nodes())
    workers.stop(neighbours(workers, 2)[0])
    assert await start(workers, 1) == [1, 2, 2]
    assert sum(actor.info.gpu[0] == third.node_id for actor in workers.actors.values()) == 1
