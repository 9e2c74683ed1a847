"""Running things in a fresh network namespace, where there is only loopback.

For servers that listen on every interface. Needs `unshare` and `ip`, but not root.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache, wraps
from itertools import permutations
from pathlib import Path

import psutil
import pytest

from benchmarks.cluster.chaos.network import UNSHARE

ROOT = Path(__file__).parents[2]

LOOPBACK_UP = ["sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"]


def require_namespaces():
    if error := _namespace_error():
        pytest.skip(f"cannot make a network namespace: {error}")


def run_in_namespace(command, timeout=60):
    """The finished process, with its output as text. Skips the test if there are no namespaces."""
    require_namespaces()
    return _run(command, timeout)


def in_namespace(test):
    """Runs a test, which takes no fixtures, in a new interpreter in a namespace of its own."""

    @wraps(test)
    def wrapper():
        script = f"from {test.__module__} import {test.__name__} as test; test.__wrapped__()"
        done = run_in_namespace([sys.executable, "-c", script])
        if done.returncode:
            pytest.fail(f"exit code {done.returncode}\n{done.stdout[-6000:]}", pytrace=False)

    return wrapper


@contextmanager
def cut_off(pid):
    """Drops every packet of a process's present connections and listeners, in a namespace."""

    def change_rules(*lines):
        path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        batch = "".join(f"rule {line}\n" for line in lines)
        subprocess.run(["ip", "-batch", "-"], input=batch, text=True, check=True, env=path)

    assert os.getpid() == 1, "it must be the first process of a namespace"
    selectors = {
        f"{local} {connection.laddr.port}"
        + (f" {remote} {connection.raddr.port}" if connection.raddr else "")
        for connection in psutil.Process(pid).net_connections()
        for local, remote in permutations(("sport", "dport"))
    }
    # The rule for local addresses would match first, so it moves behind those that drop packets.
    drops = (f"add pref 1 {selector} blackhole" for selector in selectors)
    change_rules("add pref 2 lookup local", "del pref 0", *drops)
    try:
        yield
    finally:
        change_rules(*["del pref 1"] * len(selectors), "add pref 0 lookup local", "del pref 2")


@cache
def _namespace_error():
    """Why no namespace can be made here, or None if one can."""
    try:
        done = _run(["true"], timeout=10)
    except FileNotFoundError:
        return "unshare is not installed"
    return (done.stdout.strip() or "unshare failed") if done.returncode else None


def _run(command, timeout):
    return subprocess.run(
        [*UNSHARE, *LOOPBACK_UP, *map(str, command)],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
