"""The engine thread's loop: handle messages, step, and report."""

from contextlib import suppress
from queue import Empty
from typing import NoReturn

from tandem.cluster.common.messages import WorkerMessage
from tandem.cluster.worker.mailbox import EngineCall, Mailbox
from tandem.cluster.worker.watchdog import Watchdog
from tandem.cluster.worker.worker_core import WorkerCore
from tandem.core.errors import TandemError
from tandem.core.messages import PeerLost
from tandem.engine.distributed.channel import RankLost
from tandem.engine.engine import Engine

_IDLE_SECONDS = 0.25  # leases run out even when no message comes


def run_engine_loop(
    core: WorkerCore, engine: Engine, mailbox: Mailbox, watchdog: Watchdog
) -> NoReturn:
    inbox, kv_cache = mailbox.inbox, engine.scheduler.kv_cache
    busy = False

    def handle(message: WorkerMessage | PeerLost | EngineCall | None) -> None:
        if isinstance(message, EngineCall):
            _run(message, watchdog)
        elif message:
            core.handle(message)

    while True:
        with suppress(Empty):
            handle(inbox.get(block=not busy, timeout=_IDLE_SECONDS))
        for _ in range(inbox.qsize()):
            handle(inbox.get())
        if mailbox.unflushed:
            mailbox.flush(core.status())

        busy = core.step()
        watchdog.iterations += 1

        last, status = mailbox.status, core.status()
        is_urgent = (status.role, status.state) != (last.role, last.state)
        is_urgent |= status.cache_resets != last.cache_resets
        is_urgent |= not busy and status != last
        mailbox.flush(status, is_urgent, kv_cache.take_prefix_changes())


def _run(call: EngineCall, watchdog: Watchdog) -> None:
    """A load may take minutes, and its caller has a time limit of its own."""
    watchdog.is_suspended = True
    try:
        call.result.set_result(call.work())
    except RankLost:
        raise
    except TandemError as error:
        call.result.set_exception(error)
    finally:
        watchdog.is_suspended = False
