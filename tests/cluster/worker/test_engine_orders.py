"""The two phases of an update in one worker, with a real engine."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from tandem import LLM
from tandem.cluster.worker.engine_orders import EngineOrders
from tandem.cluster.worker.worker_core import WorkerCore
from tandem.core.messages import Endpoint
from tandem.engine.reload import locate_checkpoint, spec_for
from tandem.kvtransfer.transports.base import Transfers
from tests.engine.test_weight_updates import answers, trained


def run_call(call):
    call.result.set_result(call.work())


def orders_for(engine, on_call):
    transfers, endpoint = Transfers((), lambda job: job()), Endpoint("a", engine.fingerprint, 8, {})
    core = WorkerCore(endpoint, "decode", engine, None, transfers, 0, time.monotonic)
    mailbox = SimpleNamespace(inbox=SimpleNamespace(put=on_call))
    return core, EngineOrders(core, engine, mailbox, transfers, None)


@pytest.mark.parametrize("saved_version", [0, 1])
def test_a_load_stays_only_if_the_controller_has_saved_its_version(
    tiny_llama, tmp_path, saved_version
):
    """With 0, the controller died between the load and the save, and the next one settles it."""
    folders = tiny_llama, trained(tiny_llama, tmp_path / "new")
    llm, fresh = (LLM(f, device="cpu", num_blocks=64) for f in (tiny_llama, folders[saved_version]))
    core, orders = orders_for(engine := llm._engine, run_call)
    answers(llm)  # whose blocks must not be found again

    async def update():
        spec = spec_for(locate_checkpoint(str(folders[1]), llm._launch), llm._launch)
        await orders.pause()
        assert await orders.load_weights(spec, 1) != engine.fingerprint.digests
        assert core.is_paused
        await orders.settle(saved_version)

    asyncio.run(update())
    assert (core.is_paused, core.weight_version) == (False, saved_version)
    assert engine.fingerprint == fresh._engine.fingerprint
    assert answers(llm) == answers(fresh)


def test_a_pause_that_still_waits_for_a_long_step_is_ended_by_the_next_controller(tiny_llama):
    calls = []
    core, orders = orders_for(LLM(tiny_llama, device="cpu", num_blocks=8)._engine, calls.append)

    async def run():
        both = asyncio.gather(orders.pause(), orders.settle(0))
        while not both.done():
            await asyncio.sleep(0.01)
            while calls:
                run_call(calls.pop(0))

    asyncio.run(run())
    assert not core.is_paused
