"""`tandem serve`: a private Ray cluster on this machine, from first check to last process."""

import http.client
import logging
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import psutil

from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.engine.setup import Blueprint, prepare

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_HEALTH_SECONDS = 60


def serve_until_stopped(config: ServeConfig) -> None:
    _check_address(config)
    blueprint = prepare(config)
    if blueprint.prompter().tokenizer is None:
        print("The model has no tokenizer, so prompts must be token ids.", file=sys.stderr)
    with suppress(KeyboardInterrupt), _private_ray() as logs:
        _deploy(config, blueprint, logs)
        backend, host = blueprint.backend, f"[{config.host}]" if ":" in config.host else config.host
        print(
            f"Tandem is ready at http://{host}:{config.port}/v1 with {config.prefill} prefill and "
            f"{config.decode} decode actors ({backend.device}, {backend.library}).\n"
            f"Logs are in {logs}. Ctrl-C stops it.",
            flush=True,
        )
        while True:
            time.sleep(3600)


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


@contextmanager
def _private_ray() -> Iterator[str]:
    """Yields the folder of its logs. Ray reads these variables when it is imported."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite the name, it keeps the node on loopback
        RAY_AUTH_MODE="token",  # some of Ray's ports listen on all interfaces regardless
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    import ray

    _on_stop_signals(signal.default_int_handler)
    try:
        # Without the dashboard, all that its process does is gather usage statistics. Even with
        # those off, it queries cloud metadata addresses, and Ray has no setting to leave it out.
        with patch("ray._private.node.Node.start_api_server"):
            context: Any = ray.init(
                address="local",
                _node_ip_address="127.0.0.1",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        _on_stop_signals(signal.default_int_handler)  # Ray has put in its own
        yield f"{context.address_info['session_dir']}/logs"
    finally:
        _on_stop_signals(signal.SIG_IGN)
        _kill_descendants()


def _on_stop_signals(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def _kill_descendants() -> None:
    import ray

    # Listed first, because the actors lose their parent when Ray stops.
    descendants = psutil.Process().children(recursive=True)
    ray.shutdown()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=2)


def _deploy(config: ServeConfig, blueprint: Blueprint, logs: str) -> None:
    from ray import serve

    from tandem.cluster.application import APPLICATION, CONTROLLER, application

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    try:
        serve.start(http_options={"host": config.host, "port": config.port}, logging_config=quiet)
        serve.run(application(config, blueprint), name=APPLICATION, logging_config=quiet)
        fault = serve.get_deployment_handle(CONTROLLER, APPLICATION).start_fault.remote().result()
    except Exception as error:
        reason = (str(error).strip().splitlines() or [repr(error)])[-1]
        raise TandemError(f"Ray Serve did not start: {reason} (logs are in {logs})") from error
    if fault:
        raise TandemError(fault)
    deadline = time.monotonic() + _HEALTH_SECONDS
    while not _is_healthy(config):
        if time.monotonic() > deadline:
            raise TandemError(f"the ingress did not become healthy (logs are in {logs})")
        time.sleep(0.1)


def _is_healthy(config: ServeConfig) -> bool:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    connection = http.client.HTTPConnection(host, config.port, timeout=5)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
