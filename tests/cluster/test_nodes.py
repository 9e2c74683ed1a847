"""Two and more Ray nodes, which Ray's own autoscaler starts as processes on this machine."""

import ctypes.util
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import psutil
import pytest

from tandem.cluster.ray_settings import configure_ray, free_port
from tests.cluster.server import Client, eventually, is_alive
from tests.helpers.network_namespace import cut_off, run_in_namespace
from tests.helpers.tiny_models import save_random_model

RAY = [str(Path(sys.executable).parent / "ray")]
HEAD = "f" * 51 + "00000"  # as Ray's pretend cloud knows it
NODE_TYPES = {
    "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
    "worker": {
        "resources": {"CPU": 1, "object_store_memory": 100 << 20},
        "node_config": {},
        "min_workers": 0,
        "max_workers": 2,
    },
}
CLUSTER = {
    "cluster_name": "test",
    "max_workers": 2,
    "provider": {
        "type": "fake_multinode",
        "use_node_id_as_ip": True,
        "launch_multiple": True,
        "head_node_id": HEAD,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "available_node_types": NODE_TYPES,
    "head_node_type": "ray.head.default",
    **{key: {} for key in ("auth", "file_mounts")},
    **{f"{kind}_commands": [] for kind in ("setup", "worker_setup", "worker_start_ray")},
    "cluster_synced_files": [],
}


@pytest.mark.timeout(400)
def test_the_autoscaler_supplies_nodes_and_streams_outlive_a_shutdown_and_a_cut_link(tmp_path):
    save_random_model(tmp_path, "qwen3", max_position_embeddings=8192, num_hidden_layers=4)
    script = f"from {__name__} import scenario; scenario({str(tmp_path)!r})"
    done = run_in_namespace([sys.executable, "-c", script], timeout=380)
    assert done.returncode == 0, done.stdout[-6000:]


def start_head(scratch, idle_minutes=5):
    """The namespace has no way out, and all its processes end with this one."""
    configure_ray("127.0.0.1", scratch, max_requests=100)
    os.environ.update(
        RAY_FAKE_CLUSTER="1", AUTOSCALER_UPDATE_INTERVAL_S="1", RAY_TMPDIR=str(scratch)
    )
    as_head = {"RAY_CLOUD_INSTANCE_ID": HEAD, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD}
    (config := scratch / "cluster.json").write_text(
        json.dumps(CLUSTER | {"idle_timeout_minutes": idle_minutes})
    )
    flags = f"--autoscaling-config={config} --num-cpus=1 --object-store-memory={100 << 20}"
    flags += " --node-ip-address=127.0.0.1 --include-dashboard=false --disable-usage-stats"
    subprocess.run([*RAY, "start", "--head", *flags.split()], check=True, env=os.environ | as_head)


def scenario(folder):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        start_head(Path(scratch))
        check(folder)


def check(folder):
    import ray
    from ray import serve

    from tandem import LLM, SamplingParams
    from tandem.cluster.application import application
    from tandem.cluster.common.names import APPLICATION
    from tandem.cluster.controller.resources import RankResources
    from tandem.core.config import ServeConfig
    from tandem.engine.spec_resolution import prepare_spec

    def alone(prompt, **fields):
        [output] = llm.generate(prompt, SamplingParams(ignore_eos=True, **fields))[0].outputs
        return list(zip(output.token_ids, output.token_logprobs, strict=True))

    def node_of(actor):
        handle = ray.get_actor(actor["id"], "tandem")
        return ray.get(handle.info.remote()).node_id

    transport = "mooncake-tcp" if has_mooncake() else "auto"
    settings = {"device": "cpu", "num_threads": 1, "num_blocks": 600}
    config = ServeConfig(model=folder, actors_per_device=1, kv_transport=transport, **settings)
    server, llm = Client(folder, free_port()), LLM(folder, **settings)
    ray.init("127.0.0.1:6379")
    serve.start(http_options={"host": "127.0.0.1", "port": server.port})
    spec = prepare_spec(config)
    serve.run(application(config, spec, RankResources.of(config, spec)), name=APPLICATION)
    eventually(lambda: server.request("/health")[0] == 200, 120)
    prefill, decode = server.actors()
    assert node_of(prefill) != node_of(decode)

    prompts = [[first] * 200 for first in range(4)]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda prompt: list(server.stream(prompt, seed=1)), prompts))
    assert got == [alone(prompt, seed=1) for prompt in prompts]
    assert server.metric("handoffs_total") == 4
    used = "mooncake" if has_mooncake() else "object_store"
    assert server.metric("kv_transfer_bytes_total", transport=used) > 0

    if node_of(decode) == HEAD:  # the head cannot be shut down, so the actors trade roles
        server.request(f"/cluster/actors/{decode['id']}/drain", {})
        eventually(lambda: [a["id"] for a in server.actors("decode")] == [prefill["id"]], 30)
        eventually(lambda: server.actors("prefill"), 90)
    [decode], fields = server.actors("decode"), {"seed": 2, "max_tokens": 4000}
    stream = server.stream(prompts[0], **fields)
    start = list(islice(stream, 5))
    gcs = ray._raylet.GcsClient(address="127.0.0.1:6379")
    assert gcs.drain_node(node_of(decode), 2, "preempted", 0)[0]
    assert start + list(stream) == alone(prompts[0], **fields)
    assert (server.metric("migrations_total"), server.metric("replays_total")) == (1, 0)
    eventually(lambda: [a["state"] for a in server.actors()] == ["serving"] * 2, 120)
    assert len(ray.nodes()) == 3
    server.wait_until_idle()
    check_cut_off(server, alone)

    serve.delete(APPLICATION, _blocking=False)
    eventually(lambda: not any(a["namespace"] == "tandem" for a in named(ray)), 90)


def check_cut_off(server, alone):
    """The actor runs on, but nothing reaches it and nothing leaves it."""
    [decode], prompt, fields = server.actors("decode"), [9] * 200, {"seed": 3, "max_tokens": 2000}
    process, stream = psutil.Process(decode["pid"]), server.stream(prompt, **fields)
    start = list(islice(stream, 5))
    with cut_off(decode["pid"]):
        eventually(lambda: decode["id"] not in [actor["id"] for actor in server.actors()], 15)
        assert start + list(stream) == alone(prompt, **fields)
    assert (server.metric("replays_total"), server.metric("actors_lost_total")) == (1, 1)
    eventually(lambda: not is_alive(process), 30)
    eventually(lambda: [a["state"] for a in server.actors()] == ["serving"] * 2, 120)
    server.wait_until_idle()


def named(ray):
    return ray.util.list_named_actors(all_namespaces=True)


def has_mooncake():
    return importlib.util.find_spec("mooncake") and ctypes.util.find_library("ibverbs")
