"""`tandem serve`: a private Ray cluster on this machine, from first check to last process."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tandem.cluster.controller.shortage import describe_shortage
from tandem.cluster.launch.cleanup import Cleanup
from tandem.cluster.launch.cluster_watch import watch_own_node
from tandem.cluster.launch.deploy import ExitReason, deploy, last_line, ready_message, stop_signals
from tandem.cluster.launch.existing_cluster import serve_on_cluster
from tandem.cluster.launch.shutdown import finish_requests
from tandem.cluster.ray_settings import configure_ray
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.spec_resolution import prepare_spec
from tandem.ops.driver import Driver


def serve_until_stopped(config: ServeConfig) -> NoReturn:
    """Ray runs on a thread of its own, because it crashes if a signal interrupts its start. The
    cluster keeps nothing worth saving, so a stop kills its processes: at once for Ctrl-C, and for
    SIGTERM when the requests have finished."""
    if config.address:
        serve_on_cluster(config, config.address)
    _check_address(config)
    cleanup = Cleanup()
    with _exiting_on_stop(cleanup):  # a download or a first build may take minutes
        spec = prepare_spec(config, _check_gpus)
        assert isinstance(spec.config, ServeConfig)
        config = spec.config  # with the roles that suit this machine
        if spec.renderer().tokenizer is None:
            print("The model has no tokenizer, so prompts must be token ids.", file=sys.stderr)

        exit_reason = ExitReason()  # takes over the signals
        replicas = config.api_server_count
        limits = (replicas * config.max_num_queued_reqs, replicas * config.max_body_memory)
        configure_ray(config.host, cleanup.scratch, *limits)
        is_ready = threading.Event()
        arguments = (config, spec, exit_reason, is_ready)
        threading.Thread(target=_run, args=arguments, daemon=True).start()
        error_message = exit_reason.wait()
        if is_ready.is_set() and not (error_message or exit_reason.is_interrupted):
            finish_requests(config.shutdown_timeout, exit_reason)
        _exit(cleanup, error_message)


@contextmanager
def _exiting_on_stop(cleanup: Cleanup) -> Iterator[None]:
    handlers = {
        number: signal.signal(number, lambda *_: _exit(cleanup)) for number in stop_signals()
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        cleanup.cancel()


def _exit(cleanup: Cleanup, error_message: str | None = None) -> NoReturn:
    try:
        if error_message:
            print(f"error: {error_message}", file=sys.stderr, flush=True)
        cleanup.run()
    finally:
        os._exit(1 if error_message else 0)


def _run(
    config: ServeConfig, spec: EngineSpec, exit_reason: ExitReason, is_ready: threading.Event
) -> None:
    try:
        from tandem.cluster.common import ray_compat

        logs = ray_compat.start_local_cluster()
        watch_own_node(exit_reason.put, logs)
        _check_capacity(config, spec)
        backends = deploy(config, spec, logs, config.local_host)
        is_ready.set()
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


def _check_gpus(spec: EngineSpec) -> None:
    """Before a download that would be in vain."""
    config = spec.config
    assert isinstance(config, ServeConfig)
    on_whole_gpus = spec.device == "cuda" and config.max_ranks > 1
    if on_whole_gpus and config.launch_ranks > (gpus := len(Driver().gpus())):
        raise TandemError(describe_shortage(config, spec, gpus, "this machine"))


def _check_capacity(config: ServeConfig, spec: EngineSpec) -> None:
    """No other node will come."""
    from tandem.cluster.controller.resources import RankResources

    resources = RankResources.of(config, spec)
    room = resources.sharers * resources.devices
    is_limited = config.actors_per_device or (spec.device == "cuda" and config.max_ranks > 1)
    if is_limited and config.launch_ranks > room:
        raise TandemError(describe_shortage(config, spec, room, "this machine"))
