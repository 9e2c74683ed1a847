"""Notices that the Ray cluster under `tandem serve` is gone, which Ray does not tell its driver.

Each function returns at once, and later calls `on_loss` from a thread, with a message for the user.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

import psutil

from tandem.cluster.launch.cleanup import has_ended

_POLL_SECONDS = 0.5
# A head may restart. After 60 s without one, Ray ends the driver with a message of its own.
_SILENCE_SECONDS = 40


def watch_own_node(on_loss: Callable[[str], None], logs: str) -> None:
    """For the node that this process has started."""
    children = {}
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            children[child.name()] = child

    def watch() -> None:
        while True:
            for name in ("gcs_server", "raylet"):  # the first takes the second with it
                if name not in children or has_ended(children[name]):
                    on_loss(
                        f"Ray's {name} has died, and the cluster with it; see {logs}/{name}.out, "
                        "and the kernel's log for a lack of memory"
                    )
                    return
            time.sleep(_POLL_SECONDS)

    threading.Thread(target=watch, daemon=True).start()


def watch_cluster(
    on_loss: Callable[[str], None], address: str, silence_seconds: float = _SILENCE_SECONDS
) -> None:
    """For a cluster that this process has joined. After a loss, no call to Ray may return."""
    import ray

    from tandem.cluster.common import ray_compat

    own_node = ray.get_runtime_context().get_node_id()
    answers: SimpleQueue[bool] = SimpleQueue()  # whether our node is alive

    def ask() -> None:
        while True:
            with suppress(ray.exceptions.RayError):  # which is no answer
                answers.put(any(node.id == own_node for node in ray_compat.alive_nodes()))
            time.sleep(_POLL_SECONDS)

    def watch() -> None:
        # Polls are counted and not timed, so that a pause of this process is no silence.
        silent_polls = 0
        while silent_polls * _POLL_SECONDS < silence_seconds:
            try:
                if not answers.get(timeout=_POLL_SECONDS):
                    on_loss(
                        f"this machine's node of the Ray cluster at {address} has died; "
                        "Tandem may still run on the others, see `serve status` there"
                    )
                    return
                silent_polls = 0
            except Empty:
                silent_polls += 1
        on_loss(f"the Ray cluster at {address} is gone: no answer for {silence_seconds:g} s")

    for target in (ask, watch):
        threading.Thread(target=target, daemon=True).start()
