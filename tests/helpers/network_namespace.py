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

ROOT = Path(__file__).parent.parent

# With process ids of its own too, so that nothing outlives the command, even if it is stopped.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
LOOPBACK_UP = ["sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"]


def run_in_namespace(command, timeout=60):
    """The finished process, with its output as text. Skips the test if there are no namespaces."""
    if obstacle := _obstacle():
        pytest.skip(f"cannot make a network namespace: {obstacle}")
    return _run(command, timeout)


def in_namespace(test):
    """Runs a test, which takes no fixtures, in a new interpreter in a namespace of its own."""

    @wraps(test)
    def outside():
        script = f"from {test.__module__} import {test.__name__} as test; test.__wrapped__()"
        done = run_in_namespace([sys.executable, "-c", script])
        if done.returncode:
            pytest.fail(f"exit code {done.returncode}\n{done.stdout[-6000:]}", pytrace=False)

    return outside


@contextmanager
def cut_off(pid):
    """Drops every packet of a process's present connections and listeners, in a namespace."""

    def rules(*lines):
        path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        batch = "".join(f"rule {line}\n" for line in lines)
        subprocess.run(["ip", "-batch", "-"], input=batch, text=True, check=True, env=path)

    assert os.getpid() == 1, "it must be the first process of a namespace"
    holes = {
        f"{own} {link.laddr.port}" + (f" {far} {link.raddr.port}" if link.raddr else "")
        for link in psutil.Process(pid).net_connections()
        for own, far in permutations(("sport", "dport"))
    }
    rules(
        "add pref 2 lookup local", "del pref 0", *(f"add pref 1 {hole} blackhole" for hole in holes)
    )
    try:
        yield
    finally:
        rules(*["del pref 1"] * len(holes), "add pref 0 lookup local", "del pref 2")


@cache
def _obstacle():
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
