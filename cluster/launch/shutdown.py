"""How `tandem serve` lets running requests finish before it stops anything."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tandem.cluster.launch.deploy import ExitReason

_MARGIN_SECONDS = 15  # past the timeout; a controller may have to be replaced first
_FLUSH_SECONDS = 0.5  # for the proxy to pass the last bytes on


def finish_requests(seconds: float, exit_reason: ExitReason) -> None:
    """Refuses new requests, and ends with an error those that still run after `seconds`. Ctrl-C
    ends the wait."""
    if seconds:
        print(f"Running requests have {seconds:g} s to finish.", file=sys.stderr, flush=True)
    thread = threading.Thread(target=shut_down_launches, args=(seconds,), daemon=True)
    thread.start()
    deadline = time.monotonic() + seconds + _MARGIN_SECONDS
    while thread.is_alive() and time.monotonic() < deadline:
        if seconds and exit_reason.is_interrupted:
            return
        thread.join(0.1)


def shut_down_launches(seconds: float, is_chosen: Callable[[str], bool] = bool) -> None:
    import ray
    from ray.exceptions import RayActorError

    from tandem.cluster.common.clients import ActorClient, ControllerApi
    from tandem.cluster.common.names import CONTROLLER_NAMESPACE
    from tandem.cluster.controller.launch_registry import launch_ids, load_record

    deadline = time.monotonic() + seconds
    while launches := [
        launch
        for launch in filter(is_chosen, launch_ids())
        if (record := load_record(launch)) and record.phase != "stopped"
    ]:
        calls = []
        for launch in launches:
            with suppress(ValueError):  # until an ingress replica has started another
                handle = ray.get_actor(launch, CONTROLLER_NAMESPACE)
                left = max(deadline - time.monotonic(), 0)
                calls.append(ActorClient[ControllerApi](handle).call(ControllerApi.shut_down, left))
        with suppress(RayActorError):
            ray.get(calls)
        time.sleep(_FLUSH_SECONDS)
