"""`tandem serve`: a private Ray cluster on this machine, from first check to last process."""

import ctypes
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from tandem.cluster.launch.deploy import ExitReason, deploy, last_line, ready_message, stop_signals
from tandem.cluster.launch.existing_cluster import serve_on_cluster
from tandem.cluster.ray_settings import configure_ray
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.engine.engine_spec import EngineSpec, prepare_spec

_PR_SET_CHILD_SUBREAPER = 36


def serve_until_stopped(config: ServeConfig) -> NoReturn:
    """Ray runs on a thread of its own, because it crashes if a signal interrupts its start. The
    cluster keeps nothing worth saving, so a stop kills its processes and leaves at once."""
    if config.address:
        serve_on_cluster(config, config.address)
    _check_address(config)
    with _exiting_on_stop():  # a download or a first build may take minutes
        spec = prepare_spec(config)
        if spec.renderer().tokenizer is None:
            print("The model has no tokenizer, so prompts must be token ids.", file=sys.stderr)

        exit_reason = ExitReason()  # takes over the signals
        scratch = Path(tempfile.mkdtemp(prefix="tandem-", dir="/tmp"))
        configure_ray(config.host, scratch, config.api_server_count * config.max_num_queued_reqs)
        threading.Thread(target=_run, args=(config, spec, exit_reason), daemon=True).start()
        _exit(exit_reason.wait(), scratch)


@contextmanager
def _exiting_on_stop() -> Iterator[None]:
    handlers = {number: signal.signal(number, lambda *_: _exit()) for number in stop_signals()}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _exit(error_message: str | None = None, scratch: Path | None = None) -> NoReturn:
    try:
        if error_message:
            print(f"error: {error_message}", file=sys.stderr, flush=True)
        _kill_descendants()
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os._exit(1 if error_message else 0)


def _run(config: ServeConfig, spec: EngineSpec, exit_reason: ExitReason) -> None:
    try:
        from tandem.cluster.common import ray_compat

        logs = ray_compat.start_local_cluster()
        _check_capacity(config, spec)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
        backends = deploy(config, spec, logs, host)
        message = ready_message(config, config.host, backends)
        print(f"{message}\nLogs are in {logs}. Ctrl-C stops it.", flush=True)
    except TandemError as error:
        exit_reason.put(str(error))
    except Exception as error:
        exit_reason.put(f"Ray did not start: {last_line(error)}")
    threading.Event().wait()  # Ray's processes die with the thread that started them


def _check_address(config: ServeConfig) -> None:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((config.host, config.port))
    except (OSError, TypeError) as error:
        raise TandemError(
            f"cannot listen on {config.host!r} port {config.port}: "
            f"{getattr(error, 'strerror', error)}; choose another --host or --port"
        ) from None


def _kill_descendants() -> None:
    # All are frozen first, so that none can start another behind our back.
    frozen: set[psutil.Process] = set()
    while found := set(psutil.Process().children(recursive=True)) - frozen:
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        frozen |= found
    for stream in (sys.stdout, sys.stderr):  # Ray would report each death
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that we can wait for grandchildren
    for process in frozen:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(frozen, timeout=10)


def _check_capacity(config: ServeConfig, spec: EngineSpec) -> None:
    from tandem.cluster.controller.resources import RankResources

    resources, ranks = RankResources.of(config, spec), config.launch_ranks
    room, what = (
        resources.sharers * resources.devices,
        "ranks" if config.max_ranks > 1 else "actors",
    )
    if ranks <= room:  # no other node will come
        return
    if spec.device == "cuda" and config.max_ranks > 1:
        raise TandemError(
            f"the actors' {ranks} ranks need a GPU each, and this machine has {resources.devices}; "
            "use fewer ranks or actors, or --prefill 0"
        )
    if config.actors_per_device:
        raise TandemError(
            f"--actors-per-device {resources.sharers} leaves room for {room} "
            f"of the {ranks} {what} on this machine; raise it or start fewer"
        )
