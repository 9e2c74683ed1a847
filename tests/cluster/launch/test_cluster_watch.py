"""A driver on a cluster that `ray start` made, whose node or head then dies."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from queue import Empty, SimpleQueue

import psutil
import pytest

from tandem.cluster.launch.cluster_watch import watch_cluster
from tandem.cluster.ray_settings import configure_ray
from tests.cluster.test_nodes import RAY
from tests.helpers.network_namespace import run_in_namespace

ADDRESS = "127.0.0.2:6379"


@pytest.mark.parametrize(
    ("victim", "message"),
    [("raylet", "node of the Ray cluster at"), ("gcs_server", "is gone: no answer for 6 s")],
)
def test_the_loss_of_a_joined_cluster_is_reported(victim, message):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        script = f"from {__name__} import scenario; scenario({victim!r}, {scratch!r})"
        done = run_in_namespace([sys.executable, "-c", script], timeout=150)
    assert done.returncode == 0 and message in done.stdout, done.stdout[-6000:]


def scenario(victim, scratch):
    """Runs in a namespace, all of whose processes end with this one."""
    configure_ray("127.0.0.1", Path(scratch), max_requests=100)
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1", RAY_TMPDIR=scratch)
    from tandem.cluster.common.ray_compat import connect_to_cluster

    flags = "start --head --node-ip-address=127.0.0.2 --num-cpus=0 --include-dashboard=false"
    command = [*RAY, *flags.split()]
    subprocess.run([*command, f"--object-store-memory={100 << 20}"], check=True)
    connect_to_cluster(ADDRESS)
    losses = SimpleQueue()
    watch_cluster(losses.put, ADDRESS, silence_seconds=6)
    with pytest.raises(Empty):
        losses.get(timeout=7 if victim == "gcs_server" else 1)
    next(process for process in psutil.process_iter() if process.name() == victim).kill()
    print(losses.get(timeout=50), flush=True)
    os._exit(0)
