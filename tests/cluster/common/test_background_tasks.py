"""A bug in a background task is logged and fails the health check. It is no lost peer."""

import asyncio
from unittest.mock import patch

import pytest

from tandem.cluster.common.background_tasks import BackgroundTasks
from tandem.cluster.common.connection import Connection
from tandem.cluster.common.errors import Unavailable
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.core.config import ServeConfig
from tandem.core.messages import Submit
from tandem.core.request import RequestLimits
from tandem.core.sampling_params import SamplingParams


class FakeWorker:
    """`watch` gives the future `crash`, and calls to `deliver` are kept and never answered."""

    def __init__(self):
        self.crash, self.deliveries = asyncio.Future(), asyncio.Queue()

    def call(self, method, *arguments):
        return self.crash if method.__name__ == "watch" else self.deliveries.put(arguments[1])


async def connect(*listeners):
    worker, tasks, losses = FakeWorker(), BackgroundTasks(), []
    connection = Connection(tasks, "w", None, lambda *loss: losses.append(loss), *listeners)
    with patch("tandem.cluster.common.connection.find_worker", return_value=worker):
        await asyncio.sleep(0.01)
    return connection, worker, tasks, losses


def test_a_bug_in_a_listener_is_not_taken_for_a_lost_peer(caplog):
    async def scenario():
        async def listen(_):
            int("no number")

        _, _, tasks, losses = await connect(listen)
        assert isinstance(tasks.failure, ValueError) and not losses

    asyncio.run(scenario())
    assert "Traceback" in caplog.text and "no number" in caplog.text


def test_a_peers_last_word_makes_its_loss_a_crash():
    async def scenario():
        _, worker, tasks, losses = await connect()
        worker.crash.set_result("an illegal address")
        await asyncio.sleep(0.01)
        assert losses == [("w", "crash")] and not tasks.failure

    asyncio.run(scenario())


def test_many_long_prompts_go_in_several_calls_and_in_order():
    async def scenario():
        connection, worker, _, _ = await connect()
        limits = RequestLimits(10, frozenset(), 99_999, 99_999)
        sent = [Submit(limits.make_request([1] * 60_000, SamplingParams())) for _ in range(5)]
        with patch("tandem.cluster.common.connection.await_reply", lambda call: call):
            for message in sent:
                connection.send(message)
            calls = [await worker.deliveries.get() for _ in range(3)]
        assert calls == [sent[:2], sent[2:4], sent[4:]]

    asyncio.run(scenario())


def test_an_ingress_whose_task_has_failed_is_unhealthy():
    async def scenario():
        async def exchange(*_):
            raise KeyError("a bug")

        replica = ClusterClient(ServeConfig(model="m"), 100, exchange)
        replica.require_no_failure()
        await asyncio.sleep(0.01)
        for check in (replica.require_no_failure, replica.require_health):
            with pytest.raises(Unavailable, match="a bug"):
                check()

    asyncio.run(scenario())
