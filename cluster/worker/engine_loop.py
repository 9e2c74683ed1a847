"""The engine thread's loop: handle messages, step, and report."""

import time
from contextlib import suppress
from queue import Empty
from typing import NoReturn

from tandem.cluster.worker.mailbox import Mailbox
from tandem.cluster.worker.watchdog import Watchdog
from tandem.cluster.worker.worker_core import WorkerCore
from tandem.engine.engine import Engine

_IDLE_SECONDS = 0.25  # leases run out even when no message comes
_PREFIX_HASH_SECONDS = 0.2  # how often a busy engine looks for changes in its prefix cache


def run_engine_loop(
    core: WorkerCore, engine: Engine, mailbox: Mailbox, watchdog: Watchdog
) -> NoReturn:
    inbox, prefix_hashes = mailbox.inbox, engine.scheduler.pool.prefix_hashes
    busy, compared_at = False, 0.0
    while True:
        with suppress(Empty):
            core.handle(inbox.get(block=not busy, timeout=_IDLE_SECONDS))
        for _ in range(inbox.qsize()):
            core.handle(inbox.get())
        if mailbox.unflushed:
            mailbox.flush(core.status())

        was_busy, busy = busy, core.step()
        watchdog.iterations += 1

        if (was_busy and not busy) or time.monotonic() - compared_at > _PREFIX_HASH_SECONDS:
            compared_at = time.monotonic()
            if prefix_hashes != mailbox.prefix_hashes:
                mailbox.prefix_hashes = frozenset(prefix_hashes)
        last, status = mailbox.status, core.status()
        is_urgent = (status.role, status.state) != (last.role, last.state)
        is_urgent |= status.cache_resets != last.cache_resets
        mailbox.flush(status, is_urgent or (not busy and status != last))
