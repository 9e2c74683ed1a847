"""What `tandem serve` does on any Ray cluster: deploy, wait until ready, wait for a signal."""

import http.client
import logging
import signal
import time
from contextlib import closing, suppress
from queue import SimpleQueue

from tandem.cluster.common.errors import Asleep
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.core.progress import ProgressBar
from tandem.engine.engine_spec import EngineSpec

_HEALTH_SECONDS = 60


def stop_signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])]


class ExitReason(SimpleQueue[str | None]):
    """What went wrong, or None for a signal."""

    def __init__(self) -> None:
        for number in stop_signals():
            signal.signal(number, lambda *_: self.put(None))

    def wait(self) -> str | None:
        # Polls, because a signal that lands on one of Ray's threads would not end a blocking wait.
        while self.empty():
            time.sleep(0.1)
        return self.get()


def deploy(config: ServeConfig, spec: EngineSpec, logs: str, host: str | None) -> str:
    """Returns when requests can be served, with what the actors run on. `host` is where this
    process reaches the port, if so."""
    from ray import serve

    from tandem.cluster.application import CONTROLLER, application
    from tandem.cluster.common import ray_compat
    from tandem.cluster.common.clients import ControllerClient
    from tandem.cluster.common.connection import APPLICATION
    from tandem.cluster.controller.resources import RankResources

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    try:
        options = {"host": config.host, "port": config.port}
        serve.start(proxy_location="HeadOnly", http_options=options, logging_config=quiet)
        bound = application(config, spec, RankResources.of(config, spec))
        serve.run(bound, name=APPLICATION, logging_config=quiet)
        controller = ControllerClient(ray_compat.deployment_handle(CONTROLLER, APPLICATION))
        with ProgressBar() as bar:
            while True:
                report = controller.wait_for_start_report()
                bar.show(report.progress)
                if report.is_complete or report.start_error:
                    break
    except Exception as error:
        reason = last_line(error)
        raise TandemError(f"Ray Serve did not start: {reason} (logs are in {logs})") from error
    if report.start_error:
        raise TandemError(report.start_error)
    deadline, replicas = time.monotonic() + _HEALTH_SECONDS, range(config.api_server_count)
    while host and not all(_is_healthy(host, config.port) for _ in replicas):  # in turn
        if time.monotonic() > deadline:
            raise TandemError(f"the ingress did not become healthy (logs are in {logs})")
        time.sleep(0.1)
    return "; ".join(report.backends) or spec.device  # none if it has been put to sleep


def ready_message(config: ServeConfig, host: str, backends: str) -> str:
    url = f"http://{f'[{host}]' if ':' in host else host}:{config.port}/v1"
    actors = f"{config.prefill} prefill and {config.decode} decode actors"
    return f"Tandem is ready at {url} with {actors} ({backends})."


def last_line(error: Exception) -> str:
    """Ray puts whole tracebacks into its messages, and the cause at their end."""
    return (str(error).strip().splitlines() or [repr(error)])[-1]


def _is_healthy(host: str, port: int) -> bool:
    connection = http.client.HTTPConnection(host, port, timeout=5)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("GET", "/health")
        response = connection.getresponse()  # a training loop may have been quicker than we
        return response.status == 200 or f'"code":"{Asleep.code}"'.encode() in response.read()
    return False
