"""A real worker says that its engine has crashed before it exits. One that is killed cannot."""

import asyncio
import subprocess
import sys

import psutil

from tandem.cluster.launch.cleanup import Cleanup
from tandem.cluster.ray_settings import configure_ray
from tests.cluster.server import eventually, is_alive
from tests.helpers.network_namespace import ROOT


def test_a_crash_is_told_from_a_kill(tiny_llama):
    script = f"from {__name__} import run; run({str(tiny_llama)!r})"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr[-6000:]


def run(model):
    """The cluster's processes end with this one."""
    configure_ray("127.0.0.1", Cleanup().scratch, max_requests=100)
    from tandem.cluster.common import ray_compat

    ray_compat.start_local_cluster()
    asyncio.run(check(model))


async def check(model):
    from tandem.cluster.common.clients import WorkerApi, start_actor
    from tandem.cluster.common.connection import run_until_lost
    from tandem.cluster.worker.worker import Worker
    from tandem.core.config import ServeConfig
    from tandem.core.messages import Submit
    from tandem.engine.spec_resolution import prepare_spec

    config = ServeConfig(model=model, device="cpu", num_blocks=16)
    spec = prepare_spec(config)
    crashing, killed = (start_actor(Worker, {}, name, "decode", config, spec, 2) for name in "ab")
    processes = [psutil.Process((await w.call(WorkerApi.info)).pid) for w in (crashing, killed)]
    losses = asyncio.gather(run_until_lost(crashing), run_until_lost(killed))
    await crashing.call(WorkerApi.deliver, None, [Submit(request=None)])
    processes[1].kill()
    (cause, reason), (other_cause, _) = await losses
    assert (cause, other_cause) == ("crash", "exit") and "AttributeError" in reason
    eventually(lambda: not any(map(is_alive, processes)))
