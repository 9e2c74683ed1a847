"""The variables for a private Ray cluster. Ray reads them when it is imported."""

import os
import secrets
import socket
from pathlib import Path

# HAProxy reaches the ingress replicas at the node's address, and they listen on --host.
_HOSTS_WITH_LOOPBACK = ("127.0.0.1", "localhost", "0.0.0.0")

_HAPROXY = "RAY_SERVE_ENABLE_HA_PROXY"

_TUNING = {
    # Nobody reads a private cluster's records, and a CPU's steps need the cores.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # A token then reaches its socket without a change of thread.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
}


def configure_ray(host: str, scratch: Path) -> None:
    """`scratch` is a private folder with a short path, since sockets go there."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite the name, it keeps the node on loopback
        RAY_AUTH_MODE="token",  # some of Ray's ports listen on all interfaces regardless
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1",  # it would take SIGTERM for a crash
    )
    # Not the default, since HAProxy does not pass on a hang-up while a response is silent.
    wanted = os.environ.get(_HAPROXY) == "1" and host in _HOSTS_WITH_LOOPBACK
    os.environ[_HAPROXY] = str(int(wanted))
    haproxy = _haproxy(scratch) if wanted else {}
    for name, value in (_TUNING | haproxy).items():
        os.environ.setdefault(name, value)


def _haproxy(scratch: Path) -> dict[str, str]:
    """In place of Serve's Python proxy. With its default paths and ports, two clusters collide."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    own = {
        "CONFIG_FILE_LOC": scratch / "haproxy.cfg",
        "SOCKET_PATH": scratch / "admin.sock",
        "EXPORTER_SOCKET_PATH": scratch / "exporter.sock",
        "METRICS_SOCKET_PATH": scratch / "metrics.sock",
        "SERVER_STATE_BASE": scratch,
        "SERVER_STATE_FILE": scratch / "state",
        "LOG_TARGET": scratch / "unread.sock",  # not the machine's syslog
        "METRICS_PORT": 0,
    }
    return {f"RAY_SERVE_HAPROXY_{name}": str(value) for name, value in own.items()} | {
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(free_port),
    }
