"""`--address` and the Serve builder, on a head with no weights and a worker with its own home."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tandem.cluster.ray_settings import configure_ray
from tandem.ops.build import cache_folder
from tests.cluster.server import Client, Server, eventually, is_alive
from tests.cluster.steady_load import SteadyLoad, answers_of
from tests.cluster.test_nodes import RAY, named
from tests.helpers.network_namespace import run_in_namespace
from tests.helpers.tiny_models import save_random_model

ADDRESS = "127.0.0.2:6379"  # Ray takes 127.0.0.1 to mean a machine's outer address
KEY = "of-the-nodes"
FLAGS = "--device cpu --prefill 0 --num-blocks 64 --host 0.0.0.0"


@pytest.mark.timeout(500)
def test_tandem_joins_a_cluster_is_updated_there_and_leaves_it_running(tmp_path):
    for name, layers in (("first", 2), ("second", 1), ("cut", 1)):
        save_random_model(
            tmp_path / "worker" / name,
            "llama",
            num_hidden_layers=layers,
            max_position_embeddings=1024,
        )
    os.truncate(tmp_path / "worker/cut/model.safetensors", 9999)
    shutil.copytree(
        tmp_path / "worker", tmp_path / "head", ignore=shutil.ignore_patterns("*.safetensors")
    )
    script = f"from {__name__} import scenario; scenario({str(tmp_path)!r})"
    done = run_in_namespace([sys.executable, "-c", script], timeout=480)
    assert done.returncode == 0, done.stdout[-6000:]


def scenario(homes):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        start_nodes(Path(homes), Path(scratch))
        check(Path(homes) / "worker")


def start_nodes(homes, scratch):
    """The namespace has no way out, and all its processes end with this one."""
    configure_ray("0.0.0.0", scratch, max_requests=100)
    os.environ.update(
        TANDEM_CACHE_DIR=str(cache_folder()),
        HOME=str(homes / "head"),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1",
        RAY_TMPDIR=str(scratch),
    )
    start = [*RAY, "start", f"--object-store-memory={100 << 20}"]
    for home, flags in (
        ("head", "--node-ip-address=127.0.0.2 --head --num-cpus=0 --include-dashboard=false"),
        ("worker", f"--node-ip-address=127.0.0.3 --address={ADDRESS} --num-cpus=1"),
    ):
        own = {"HOME": str(homes / home), "TANDEM_API_KEY": KEY}
        subprocess.run([*start, *flags.split()], check=True, env=os.environ | own)


def refusal(address, **variables):
    command = [sys.executable, "-m", "tandem", "serve", "~/second", "--address", address]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def check(weights):
    import ray

    assert "no Ray cluster answers at 127.0.0.1:1" in refusal("127.0.0.1:1")
    assert "refused this machine's token" in refusal(ADDRESS, RAY_AUTH_TOKEN="wrong")
    with Server("~/first", f"--address {ADDRESS} {FLAGS}") as server:
        first = list(server.stream([5, 6, 7], seed=1))
        assert "on this cluster already" in refusal("auto")
        assert list(server.stream([5, 6, 7], seed=1)) == first

        ray.init(ADDRESS)
        old, client = psutil.Process(server.actors()[0]["pid"]), Client("", server.port, KEY)
        with SteadyLoad(client, *(answers_of(weights / n) for n in ("first", "second"))) as load:
            update(server)
            eventually(lambda: not is_alive(old), 60)
            load.wait_for_answers()
        assert (load.served_by[0], load.served_by[-1]) == (0, 1)
        assert list(server.stream([5, 6, 7], seed=1)) != first
        assert server.request("/v1/models", key="")[0] == 401
        status, text = server.request("/reset_prefix_cache", {})
        assert status == 403 and "beyond loopback" in text

        roll_back_a_failed_update(server)

        assert server.stop() == 0, server.log()
        assert server.log().endswith("the cluster stays.\n"), server.log()
    eventually(
        lambda: (
            not [
                a for a in named(ray) if a["namespace"] in ("tandem", "tandem-controllers", "serve")
            ]
        ),
        30,
    )
    assert [node["Alive"] for node in ray.nodes()] == [True, True]


def deploy(model):
    """As the dashboard does for `serve deploy`."""
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    args = {"model": model, "device": "cpu", "prefill": 0, "num-blocks": 64}
    entry = {"name": "tandem", "import_path": "tandem.cluster.application:build", "args": args}
    _get_global_client().deploy_apps(ServeDeploySchema(applications=[entry]))


def update(server):
    def is_updated():
        status, text = server.request("/v1/models")
        return status == 200 and json.loads(text)["data"][0]["id"] == server.model

    server.model, server.key = "~/second", KEY
    server.client = server.client.with_options(api_key=server.key)
    deploy(server.model)
    eventually(is_updated, 120)


def roll_back_a_failed_update(server):
    """The running launch is Serve's target again, so a new ingress replica finds its actors."""
    import ray

    from tandem.cluster.common.ray_compat import application_status

    def wait_for(status):
        eventually(lambda: time.sleep(0.5) or application_status("tandem")[0] == status, 120)

    def ingresses():
        named = psutil.process_iter(["name"])
        return [p for p in named if "tandem:ingress" in (p.info["name"] or "") and is_alive(p)]

    actors = [actor["id"] for actor in server.actors()]
    deploy("~/cut")
    wait_for("DEPLOY_FAILED")
    assert "is damaged" in str(ray.serve.status().applications["tandem"])
    deploy(server.model)
    wait_for("RUNNING")
    [ingress] = ingresses()
    ingress.kill()
    eventually(lambda: time.sleep(0.5) or set(ingresses()) - {ingress}, 60)
    eventually(lambda: server.request("/health")[0] == 200, 60)
    assert [actor["id"] for actor in server.actors()] == actors
