"""`tandem serve` as a process: its error messages, progress bar and shutdown."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from fastapi import HTTPException, Request

from tandem.cluster.ingress.api.auth import require_admin
from tandem.cluster.ray_settings import free_port
from tandem.core.config import ServeConfig
from tests.cluster.server import Server, eventually, is_alive
from tests.helpers.network_namespace import ROOT
from tests.helpers.tiny_models import edit_json


def serve_error(*arguments, **env):
    command = [sys.executable, "-m", "tandem", "serve", "--port", free_port(), *arguments]
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | env, timeout=120
    )
    assert result.returncode != 0
    assert "Traceback" not in result.stdout + result.stderr
    return result.stderr


def one_line(text):
    [line] = text.splitlines()
    return line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--block-size 12", "--block-size is invalid: it must be a power of two; got 12"),
        ("--decode 0", "--decode is invalid"),
        ("--kv-cache-ratio nan", "--kv-cache-ratio is invalid"),
        ("--max-model-len 513", "--max-model-len is 513 but the model has 512 positions"),
    ],
)
def test_a_wrong_value_is_refused(tiny_llama, flags, message):
    assert message in one_line(serve_error(tiny_llama, *flags.split()))


def test_an_unknown_flag_is_refused(tiny_llama):
    assert "No such option" in serve_error(tiny_llama, "--prefil", "2")


@pytest.mark.parametrize("name", ["./no/such/folder", "nobody/no-such-model", "not a name"])
def test_a_missing_model_is_named(name):
    assert name in one_line(serve_error(name, HF_HUB_OFFLINE="1"))


def test_an_unsupported_or_damaged_model_is_refused(tiny_llama, tmp_path):
    assert "has no config.json" in one_line(serve_error(tmp_path))
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "model.safetensors", 5000)
    assert "model.safetensors is damaged" in one_line(serve_error(tmp_path))
    edit_json(tmp_path / "config.json", model_type="bert")
    assert "'bert' is not supported" in one_line(serve_error(tmp_path))


def test_a_port_in_use_is_named(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in one_line(
            serve_error(tiny_llama, "--port", port)
        )


def test_a_missing_compiler_is_named(tiny_llama, tmp_path):
    message = serve_error(tiny_llama, TANDEM_CACHE_DIR=str(tmp_path), PATH=str(tmp_path), CXX="")
    assert "need a C++ compiler" in one_line(message)


def test_an_error_that_only_an_actor_can_find_is_reported(tiny_llama):
    message = serve_error(tiny_llama, "--prefill", 0, "--num-blocks", 10**10)
    assert message.splitlines()[-1].startswith("error: --num-blocks 10000000000 takes")


def test_a_slow_load_shows_its_progress_before_the_ready_message(tmp_path):
    shutil.copy(ROOT / "benchmarks/shapes/qwen3-0.6b.json", tmp_path / "config.json")
    flags = "--device cpu --load-format dummy --quantization wint4 --num-threads 1 --num-blocks 8"
    with Server(tmp_path, f"{flags} --max-model-len 128") as server:
        before, _ = server.log().split("Tandem is ready")
    shares = [int(share) for share in re.findall(r"Loading weights: +(\d+)%", before)]
    assert 0 < shares[0] < shares[-1] == 100 and before.endswith("\n")
    assert "2.38G/2.38G" in before  # two actors


def assert_stops_cleanly(server, how):
    server.process.send_signal(how)
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.log()

    def is_ours(process):
        try:
            return os.getsid(process.pid) == server.process.pid and is_alive(process)
        except ProcessLookupError:
            return False

    assert not any(map(is_ours, psutil.process_iter()))


def is_running(server, program):
    with suppress(psutil.NoSuchProcess):
        return any(process.name() == program for process in server.processes())


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_during_start_up_leaves_nothing_running(tiny_llama, how):
    server = Server(tiny_llama)
    if how == signal.SIGINT:  # early, while Ray itself starts
        eventually(lambda: is_running(server, "gcs_server"), 120)
    else:  # later, while Serve does
        eventually(lambda: len(server.processes()) > 7, 120)
    assert_stops_cleanly(server, how)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_while_the_kernels_compile_leaves_nothing_running(tiny_llama, tmp_path, how):
    server = Server(tiny_llama, env={"TANDEM_CACHE_DIR": str(tmp_path)})
    eventually(lambda: "Compiling the" in server.log() and len(server.processes()) > 1, 120)
    assert_stops_cleanly(server, how)
    assert not list(tmp_path.glob("*.so"))


def test_neither_the_command_nor_the_ingress_imports_a_tensor_library():
    script = """
import sys, tandem.cli, tandem.cluster.launch.local_cluster, tandem.cluster.application
sys.exit(len({"paddle", "torch"} & set(sys.modules)))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("host", "status"), [("127.0.0.1", None), ("::1", None), ("localhost", None), ("0.0.0.0", 403)]
)
def test_administrative_routes_are_off_beyond_loopback_without_their_own_key(host, status):
    def status_with(key, **keys):
        request = Request({"type": "http", "method": "POST", "headers": [(b"authorization", key)]})
        try:
            return require_admin(ServeConfig(model="-", host=host, **keys), request)
        except HTTPException as error:
            return error.status_code

    assert status_with(b"Bearer user", api_key="user") == status
    assert status_with(b"Bearer user", api_key="user", admin_api_key="admin") == 403
    assert status_with(b"Bearer admin", api_key="user", admin_api_key="admin") is None
