"""`tandem serve --address`: the application on a Ray cluster that is not ours to stop."""

import logging
import os
import socket
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any, NoReturn

from tandem.cluster.launch.deploy import ExitReason, deploy, last_line, ready_message
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError

_CONNECT_SECONDS = 5
_DELETE_SECONDS = 90


@dataclass
class _Claim:
    """What this command has started, and so may stop."""

    serve: bool = False
    application: bool = False
    is_deploying: bool = False
    lock: Any = None


class _Lock:
    """A named actor that dies with its owner, so that of two starts at once only one goes on."""


def serve_on_cluster(config: ServeConfig, address: str) -> NoReturn:
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # SIGTERM is no crash
    outcome, claim = ExitReason(), _Claim()
    threading.Thread(target=_run, args=(config, address, claim, outcome), daemon=True).start()
    fault = outcome.wait()
    try:
        if fault:
            print(f"error: {fault}", file=sys.stderr, flush=True)
        if claim.application:
            print("Deleting the application; the cluster stays.", file=sys.stderr, flush=True)
            done, terminal = threading.Event(), os.fdopen(os.dup(sys.stderr.fileno()), "w")
            for stream in (sys.stdout, sys.stderr):  # Ray would report each death
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            threading.Thread(target=_withdraw, args=(claim, done), daemon=True).start()
            if not done.wait(_DELETE_SECONDS):
                fault = "the application may still be there; see `serve status`"
                print(f"error: {fault}", file=terminal, flush=True)
    finally:
        os._exit(1 if fault else 0)


def _run(config: ServeConfig, address: str, claim: _Claim, outcome: ExitReason) -> None:
    try:
        logs = _connect(address)
        _start(config, claim, logs)
        if config.detach:
            os._exit(0)
    except TandemError as error:
        outcome.put(str(error))
    except Exception as error:
        outcome.put(f"the Ray cluster at {address} failed: {last_line(error)}")
    threading.Event().wait()


def _connect(address: str) -> str:
    """Returns the folder of the logs. Left to itself, Ray tries a wrong address for minutes."""
    import ray

    if address == "auto":
        try:
            address = ray._private.services.canonicalize_bootstrap_address(address) or address
        except ConnectionError:
            raise TandemError("--address is auto, but no Ray node runs on this machine") from None
    host, _, port = address.rpartition(":")
    if "/" in host or not (host and port.isdecimal() and int(port) < 65536):
        raise TandemError(f"--address must be HOST:PORT or auto; got {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise TandemError(f"no Ray cluster answers at {address}: {reason}") from None
    _check_membership(address)
    context: Any = ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    return f"{context.address_info['session_dir']}/logs"


def _check_membership(address: str) -> None:
    import grpc  # type: ignore[import-untyped]
    from ray._private.gcs_utils import create_gcs_channel
    from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

    messages: Any = gcs_service_pb2
    stub = gcs_service_pb2_grpc.NodeInfoGcsServiceStub(create_gcs_channel(address))
    try:
        reply = stub.GetAllNodeInfo(messages.GetAllNodeInfoRequest(), _CONNECT_SECONDS)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise TandemError(
                f"the Ray cluster at {address} refused this machine's token; put the cluster's "
                "into ~/.ray/auth_token or RAY_AUTH_TOKEN, and use the same RAY_AUTH_MODE"
            ) from None
        raise TandemError(f"{address} is not the port of a Ray head, which is often 6379") from None
    if not any(os.path.exists(node.raylet_socket_name) for node in reply.node_info_list):
        raise TandemError(f"this machine is not a node of the cluster at {address}; run it on one")


def _start(config: ServeConfig, claim: _Claim, logs: str) -> None:
    import ray

    from tandem.cluster.application import fit_to_cluster

    _check_vacancy(config, claim)
    config, spec = fit_to_cluster(config)
    spec.renderer()  # a fault in the tokenizer or the template shows here, not in a replica
    print("Starting. Actors that fit on no node wait for one; see `ray status`.", flush=True)
    [head] = [n for n in ray.nodes() if n["Alive"] and "node:__internal_head__" in n["Resources"]]
    host = head["NodeManagerAddress"] if config.host in ("0.0.0.0", "::") else config.host
    is_on_head = head["NodeID"] == ray.get_runtime_context().get_node_id()
    claim.application = claim.is_deploying = True
    try:
        where = deploy(config, spec, logs, host if is_on_head else None)
    finally:
        claim.is_deploying = False
    end = "It stays running" if config.detach else "Ctrl-C deletes it and leaves the cluster"
    message = ready_message(config, host, where)
    print(f"{message}\nLogs are in {logs} on each node. {end}.", flush=True)


def _check_vacancy(config: ServeConfig, claim: _Claim) -> None:
    import ray
    from ray import serve

    from tandem.cluster.application import listening_address
    from tandem.cluster.common.connection import APPLICATION

    taken = TandemError(
        "Tandem is on this cluster already; stop it first, with Ctrl-C or `serve shutdown`"
    )
    try:
        lock: Any = ray.remote(_Lock)
        claim.lock = lock.options(name="start", namespace="tandem-lock", num_cpus=0).remote()
    except ValueError:
        raise taken from None
    listening = listening_address()
    if listening and APPLICATION in serve.status().applications:
        raise taken
    if listening and listening != (config.host, config.port):
        raise TandemError(
            "Ray Serve runs on this cluster already, and cannot move; "
            "use --host {} --port {}, or run `serve shutdown`".format(*listening)
        )
    claim.serve = not listening


def _withdraw(claim: _Claim, done: threading.Event) -> None:
    import asyncio

    from ray import serve

    from tandem.cluster.application import listening_address
    from tandem.cluster.common.connection import APPLICATION, worker_names
    from tandem.cluster.controller.placement import remove_groups
    from tandem.cluster.controller.worker_manager import kill_workers

    while claim.is_deploying and APPLICATION not in serve.status().applications:
        time.sleep(0.2)  # or it would arrive after its deletion
    if listening_address():
        serve.delete(APPLICATION)
        if claim.serve and not serve.status().applications:
            serve.shutdown()
    kill_workers(asyncio.run(worker_names()))  # a controller that was not running left them
    remove_groups(lambda actor: True)
    done.set()
