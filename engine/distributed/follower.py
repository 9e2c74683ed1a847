"""A rank after its attention group's first: it does what that commands, and sends heartbeats."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NoReturn, TypeVar, assert_never, cast

from tandem.core.errors import TandemError
from tandem.engine.distributed.channel import RankChannel
from tandem.engine.distributed.messages import (
    HEARTBEAT_SECONDS,
    AddAdapter,
    Contribution,
    Copied,
    CopyBlocks,
    Failed,
    FollowerMessage,
    Gathered,
    Heartbeat,
    Launch,
    LaunchRest,
    LaunchToLogits,
    LeaderMessage,
    Load,
    LoadWeights,
    RemoveAdapter,
    SettleWeights,
    Sleep,
)
from tandem.engine.distributed.rank_group import RankGroup, Value
from tandem.engine.distributed.rank_weights import RankWeights
from tandem.engine.kv_cache.host_pool import HostPool
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.runner.adapter_store import PinnedAdapter
from tandem.engine.runner.model_runner import ModelRunner

Expected = TypeVar("Expected", bound=LeaderMessage)


class Follower(RankGroup):
    """It ends its process when the leader is gone, whatever the process is doing."""

    def __init__(self, channel: RankChannel) -> None:
        self._channel = channel
        threading.Thread(target=self._beat, daemon=True).start()
        load = self._expect(Load)
        super().__init__(load.spec.config.parallel, load.rank, channel.host)
        self.load_arguments = (load.spec, load.sharers)  # for `load_rank`

    def all_gather(self, value: Value) -> list[Value]:
        self._send(Contribution(value))
        return cast(list[Value], self._expect(Gathered).values)

    def follow(self, runner: ModelRunner, pool: KVPool, host_pool: HostPool | None) -> NoReturn:
        """Launches each step and each copy that the leader launches."""
        weights = RankWeights(self.load_arguments[0], self, runner.weights, pool)
        wait_for_previous: Callable[[], object] | None = None
        wait: Callable[[], object]
        while True:
            match message := self._receive():
                case Launch():
                    wait = runner.launch(pool, message.step)
                case LaunchToLogits():
                    wait = runner.launch_to_logits(pool, message.step)
                case LaunchRest():
                    wait = runner.launch_rest(pool, message.step, message.masks)
                case CopyBlocks(number, direction, blocks, slots):
                    # The leader knows only that its own rank has ended the steps that wrote them.
                    assert host_pool
                    copy = host_pool.copy(direction, blocks, slots, after=pool.device.fence())
                    copy.add_done_callback(partial(self._on_copied, number))
                    continue
                case AddAdapter(digest, packed):
                    runner.adapters.add(digest, PinnedAdapter.of(pool.device, packed))
                    continue
                case RemoveAdapter(digest):
                    runner.adapters.remove(digest)
                    continue
                case LoadWeights() | SettleWeights() | Sleep():
                    with suppress(TandemError):  # the leader has the same error
                        weights.handle(message)
                    continue
                case Load() | Gathered():
                    raise AssertionError(f"{type(message).__name__} came after loading")
                case _:
                    assert_never(message)
            if wait_for_previous:  # which frees its buffers, while the device has this step to do
                wait_for_previous()
            wait_for_previous = wait

    def fail(self, error: BaseException) -> NoReturn:
        self._send(Failed.of(error))
        self._exit(1)

    def _on_copied(self, number: int, copy: Future[float]) -> None:
        if error := copy.exception():
            self.fail(error)
        self._send(Copied(number, copy.result()))

    def _beat(self) -> None:
        while True:
            self._send(Heartbeat())
            time.sleep(HEARTBEAT_SECONDS)

    def _send(self, message: FollowerMessage) -> None:
        try:
            self._channel.send(message)
        except OSError:
            self._exit(0)

    def _expect(self, kind: type[Expected]) -> Expected:
        """While the ranks load they run the same code, so the next message's kind is known."""
        message = self._receive()
        assert isinstance(message, kind), f"expected {kind.__name__}, got {type(message).__name__}"
        return message

    def _receive(self) -> LeaderMessage:
        try:
            return self._channel.receive()
        except (EOFError, OSError):
            self._exit(0)

    def _exit(self, status: int) -> NoReturn:
        os._exit(status)
